"""What only a GPU can show: streams, devices, syncs and graphs."""

import contextlib
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

from tests.algorithms import BY_NAME, ONE_PER_CLASS
from tests.harness import NARROW, Pair, Run, cases, only, through_disk
from tests.sweep import digests

pytestmark = pytest.mark.cuda
ADAM = BY_NAME["adam"]


@pytest.fixture
def device():
    return torch.device("cuda")


def capturable(algorithm):
    return {"capturable": True} if algorithm.takes("capturable") else {}


@contextlib.contextmanager
def no_sync_and_no_copy():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert any("update_kernel" in name for name in names)
    assert not [name for name in names if "Memcpy" in name or "StreamSynchronize" in name]


def test_every_kernel_gives_the_bits_of_the_cpu_every_time():
    assert digests("cuda") == digests("cuda") == digests("cpu")


def test_import_and_cpu_steps_create_no_context():
    program = """
import torch, fused_optim
param = torch.ones(3)
param.grad = torch.ones(3)
fused_optim.Adam([param]).step()
assert not torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_step_runs_on_the_current_stream(device):
    param = torch.zeros(1000, device=device)
    param.grad = torch.zeros_like(param)
    opt = BY_NAME["sgd"].build([param], lr=1.0, weight_decay=0)
    opt.step()
    param.grad.fill_(0)  # loading a kernel for the first time may wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        param.grad.fill_(2)  # any other stream would run the step before this
        opt.step()
        assert param.tolist() == [-2] * 1000


def test_step_from_a_new_thread(device):
    pair = Pair(ADAM, device)
    for run in pair:
        run.warm_up()
        run.set_grads()
        thread = threading.Thread(target=run.opt.step)
        thread.start()
        thread.join()
        run.record()
    pair.check()


@cases("other", ["cpu", "cuda:1"])
def test_one_group_may_span_devices(device, other):
    if other == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    pair = Pair(ADAM, device)
    for run in pair:
        first, second, third = run.new_params()
        moved = nn.Parameter(second.detach().to("cpu" if run.is_torch else other))
        run.warm_up([first, moved, third], lr=torch.tensor(0.05, device=run.device))
    pair.check()
    assert torch.cuda.current_device() == 0


@cases("dtype", [torch.float32, *NARROW])
@cases("tensor_lr", [False, True])
def test_no_sync_and_no_copy_once_state_exists(run, dtype, tensor_lr):
    lr = torch.tensor(0.05, device=run.device) if tensor_lr else 0.05
    run.warm_up(run.new_params(dtype=dtype), lr=lr)
    with no_sync_and_no_copy():
        run.opt.step()


@only(ONE_PER_CLASS)
def test_no_sync_after_loading_or_under_a_grad_scaler(run):
    run.warm_up(fused=True)
    run.resume(run.params, through_disk(run.opt.state_dict()), fused=True)
    run.opt.grad_scale = torch.full((), 2.0, device=run.device)
    run.opt.found_inf = torch.zeros((), device=run.device)
    with no_sync_and_no_copy():
        run.opt.step()


@only(ONE_PER_CLASS)
def test_checkpoint_has_its_step_counts_where_torch_has(run):
    for settings in ({}, capturable(run.algorithm)):
        run.warm_up(**settings)
        saved = run.opt.state_dict()["state"]
        where = {entry["step"].device.type for entry in saved.values() if "step" in entry}
        assert where <= {"cuda" if settings else "cpu"}
        assert all(state["step"].is_cuda for state in run.opt.state.values() if "step" in state)


@cases("dtype", [torch.float32, torch.bfloat16])
@cases("tensors", [3, 120])
def test_replayed_graph_equals_eager_steps(algorithm, device, dtype, tensors):
    eager, graphed = runs = Run(algorithm, device), Run(algorithm, device)
    for run in runs:
        lr = torch.tensor(0.05, device=device)
        run.warm_up(run.new_params([(37,)] * tensors, dtype), lr=lr, **capturable(algorithm))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.opt.step()
    for rate in (0.05, 0.01, 0.2):
        for run, step in [(eager, eager.opt.step), (graphed, graph.replay)]:
            run.opt.param_groups[0]["lr"].fill_(rate)
            for p in run.params:
                p.grad.copy_(run.values(p.shape, dtype))
            step()
        assert graphed.stored_bits() == eager.stored_bits()


def test_first_launch_of_a_process_can_be_captured():
    program = """
import torch, fused_optim
param = torch.ones(3, device="cuda")
param.grad = torch.ones_like(param)
opt, graph = fused_optim.SGD([param], lr=0.25), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    opt.step()
graph.replay()
graph.replay()
assert param.tolist() == [0.5] * 3
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def assert_capture_refused(run, cause):
    before = run.stored_bits()
    filler = torch.zeros(1, device=run.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        filler.add_(1)  # an empty graph draws a warning
        with pytest.raises(RuntimeError, match=cause):
            run.opt.step()
    assert run.stored_bits() == before


@only([ADAM])
class TestCaptureThatWouldFreezeSomethingIsRefused:
    def test_not_capturable(self, run):
        run.warm_up()
        assert_capture_refused(run, "capturable is False")

    def test_first_step(self, run):
        run.start(capturable=True)
        run.set_grads()
        assert_capture_refused(run, "one step before the capture")

    def test_step_count_on_the_cpu(self, run):
        run.warm_up(capturable=True)
        state = run.opt.state[run.params[1]]
        state["step"] = state["step"].cpu()
        assert_capture_refused(run, "one step before the capture")

    def test_learning_rate_tensor_on_the_cpu(self, run):
        run.warm_up(capturable=True, lr=torch.tensor(0.05))
        assert_capture_refused(run, "not on the parameters' device")
