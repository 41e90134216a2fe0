"""What only a GPU can show of the options: syncs, graphs and the CPU's bits."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.algorithms import BY_NAME, ONE_PER_CLASS
from tests.harness import bits, cases, only, through_disk
from tests.optimizers.test_cuda import capturable, no_sync_and_no_copy
from tests.options.formats import EVERYTHING, FORMATS, SHAPES, each_class, started
from tests.options.test_backward import both_loops
from tests.options.test_model_weights import Job, assert_equal

pytestmark = pytest.mark.cuda
ADAM = BY_NAME["adam"]
ALONE = [{"max_grad_norm": 40.0}, {"skip_nonfinite": True}, {"ema_decay": 0.9}]
each_option = cases(("dtype", "options"), [(torch.float32, one) for one in ALONE] + FORMATS)
each_class_and_coded_adam = only([*ONE_PER_CLASS, ADAM])


@each_option
@each_class_and_coded_adam
def test_gives_the_bits_of_the_cpu(algorithm, dtype, options):
    # The two back ends sum the norm in different orders.
    options = options | {"max_grad_norm": None}
    cpu, gpu = runs = [started(algorithm, device, dtype, **options) for device in ("cpu", "cuda")]
    for run in runs:
        run.step(3)
    assert gpu.stored_bits() == cpu.stored_bits()


@cases("dtype", [torch.float64, torch.bfloat16])
def test_norm_repeats_bit_for_bit(dtype):
    run = started(BY_NAME["sgd"], "cuda", dtype, [(1 << 22,), *SHAPES], max_grad_norm=1.0)
    run.set_grads()
    norms = set()
    for _ in range(5):
        run.opt.step()
        norms.add(bits(run.opt.grad_norm))
    assert len(norms) == 1


@each_option
@each_class_and_coded_adam
def test_no_sync_and_no_copy_once_state_exists(algorithm, dtype, options):
    run = started(algorithm, "cuda", dtype, **options)
    run.step(2)
    with no_sync_and_no_copy():
        run.opt.step()
        norm = run.opt.grad_norm
    assert norm is None or norm.is_cuda


@each_class
def test_no_sync_to_skip_after_loading_and_under_a_grad_scaler(algorithm):
    run = started(algorithm, "cuda", torch.bfloat16, fused=True, **EVERYTHING)
    run.step(2)
    run.opt.load_state_dict(through_disk(run.opt.state_dict()))
    run.opt.grad_scale = torch.full((), 2.0, device="cuda")
    run.opt.found_inf = torch.zeros((), device="cuda")
    run.params[1].grad.fill_(torch.inf)
    before = run.stored_bits()
    with no_sync_and_no_copy():
        run.opt.step()
    assert run.stored_bits() == before
    assert run.opt.skipped_steps == 1


def test_replays_and_eager_steps_add_to_one_count_of_skips():
    run = started(ADAM, "cuda", skip_nonfinite=True, capturable=True)
    run.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run.opt.step()
    run.params[0].grad.fill_(torch.inf)
    for count, step in enumerate([graph.replay, graph.replay, run.opt.step, graph.replay], 1):
        step()
        assert run.opt.skipped_steps == count


def test_no_sync_in_backward():
    ordinary, early, _ = both_loops(ADAM, "cuda", state_dtype=torch.int8, ema_decay=0.9)
    early.train(2)
    loss = early.loss()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    ordinary.train(3)
    assert early.stored_bits() == ordinary.stored_bits()


@each_option
@each_class_and_coded_adam
def test_replayed_graph_equals_eager_steps(algorithm, dtype, options):
    options = options | capturable(algorithm)
    eager, graphed = runs = [started(algorithm, "cuda", dtype, **options) for _ in range(2)]
    for run in runs:
        run.step(2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.opt.step()
    overflows = [torch.inf, torch.nan] if options.get("skip_nonfinite") else []
    for size in (1, *overflows, 0.01, 3):  # clipped, skipped, not clipped, clipped
        for run, step in [(eager, eager.opt.step), (graphed, graph.replay)]:
            for p in run.params:
                p.grad.copy_(run.values(p.shape, dtype) * size)
            step()
        assert graphed.stored_bits() == eager.stored_bits()
        assert graphed.opt.skipped_steps == eager.opt.skipped_steps
        if eager.opt.grad_norm is not None:
            assert bits(graphed.opt.grad_norm) == bits(eager.opt.grad_norm)
    assert graphed.opt.skipped_steps == eager.opt.skipped_steps == len(overflows)


def test_grad_norm_follows_a_replay_after_an_eager_step():
    run = started(BY_NAME["sgd"], "cuda", shapes=[(4,)], max_grad_norm=1.0)
    run.step()
    graph, grad = torch.cuda.CUDAGraph(), run.params[0].grad
    with torch.cuda.graph(graph):
        run.opt.step()
    norms = []
    for size, step in [(1, run.opt.step), (10, graph.replay)]:
        grad.fill_(size)
        step()
        norms.append(run.opt.grad_norm)
    assert norms == [2, 20]


class Operations(TorchDispatchMode):
    """Records the copies between devices, the reads of a GPU's value and the largest result."""

    def __init__(self):
        super().__init__()
        self.transfers, self.largest = 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [value for value in (*args, result) if isinstance(value, torch.Tensor)]
        is_read = operator is torch.ops.aten._local_scalar_dense.default and args[0].is_cuda
        self.transfers += is_read or len({tensor.device for tensor in tensors}) > 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@cases("options", [{}, {"capturable": True}, {"ema_decay": 0.9}])
def test_checkpoints_move_all_counts_in_one_copy(options):
    run = started(ADAM, "cuda", shapes=[(3,)] * 20, **options)
    run.step()
    before = run.stored_bits()
    with Operations() as saving:
        saved = run.opt.state_dict()
    with Operations() as loading:
        run.opt.load_state_dict(saved)
    assert (saving.transfers, loading.transfers) == (0 if "capturable" in options else 1, 1)
    assert run.stored_bits() == before


@cases("other", ["cpu", "cuda:1"])
def test_norm_makes_no_copy_of_gradients_on_another_device(other):
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = [torch.zeros(100_000, dtype=torch.bfloat16, device=d) for d in ("cuda:0", other)]
    for param, value in zip(params, (3, 4), strict=True):
        param.grad = torch.full_like(param, value)
    opt = BY_NAME["sgd"].build(params, max_grad_norm=1.0)
    with Operations() as operations:
        opt.step()
    assert operations.largest < 100_000
    assert opt.grad_norm.item() == pytest.approx(5 * 100_000**0.5)


def test_average_of_buffers_takes_no_sync_and_is_replayed():
    eager, graphed = jobs = [Job("cuda", capturable=True) for _ in range(2)]
    for job in jobs:
        job.opt.average_buffers(job.model)
        job.train([0])
        job.loss(1).backward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.opt.step()
    for _ in range(2):
        eager.opt.step()
        graph.replay()
    assert_equal(graphed.averages(), eager.averages())
