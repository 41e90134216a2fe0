"""The public `step()` on the tensors that real training stacks hand it."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fused_optim
from benchmarks import contenders
from benchmarks.contenders import OURS, PLAIN
from benchmarks.models import MODELS, parameters
from fused_optim._diagnostics.suite import ALGORITHMS

# Every step unscales the same gradients again, so a real scale would soon turn them to zero.
# Exactly 1 would allow a shortcut.
LOSS_SCALE = 1 + 2**-16
NEVER = 2**31 - 1

each_case = pytest.mark.parametrize(
    ("name", "model"), [*((name, "resnet50") for name in ALGORITHMS), ("AdamW", "gpt2")]
)


class RandomGradients(nn.Module):
    def __init__(self, model, device):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(s, device=device) for s in MODELS[model])

    def forward(self, scale):
        return scale * sum((weight * torch.randn_like(weight)).sum() for weight in self.weights)


@pytest.fixture
def mesh(device, monkeypatch):
    """A real process group of one rank: a step works on the local shard, however many there are."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device.index or 0)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device.type, (1,))
    dist.destroy_process_group()


def is_implemented(step):
    """Torch's fused SGD and Adagrad take no DTensors."""
    try:
        step()
    except NotImplementedError:
        return False
    return True


@pytest.fixture
def compare_with_plain(compare, device, name, model):
    def run(table, params):
        algorithm, plain = ALGORITHMS[name], parameters(MODELS[model], device)
        calls = contenders.steps(algorithm, params)
        if "fused" in calls and not is_implemented(calls["fused"]):
            del calls["fused"]
        calls[PLAIN] = algorithm.build(fused_optim, plain).step
        compare(table, (name, model), calls, params=plain)

    return run


def parameters_after_backward(module, device):
    for _ in range(2):  # DDP rebuilds its buckets after the first pass
        module.zero_grad()
        module(torch.ones((), device=device)).backward()
    return list(module.parameters())


@each_case
@pytest.mark.usefixtures("mesh")
def test_ddp_bucket_views(compare_with_plain, device, model):
    module = DistributedDataParallel(RandomGradients(model, device), gradient_as_bucket_view=True)
    params = parameters_after_backward(module, device)
    assert any(param.grad.storage_offset() for param in params)
    compare_with_plain("DDP bucket views", params)


@each_case
def test_fsdp2_shards(compare_with_plain, device, model, mesh):
    module = fully_shard(RandomGradients(model, device), mesh=mesh)
    params = parameters_after_backward(module, device)
    assert all(isinstance(param.grad, DTensor) for param in params)
    compare_with_plain("FSDP2 shards", params)


@pytest.mark.parametrize("model", ["resnet50"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_channels_last(compare_with_plain, device, model):
    module = RandomGradients(model, device).to(memory_format=torch.channels_last)
    params = parameters_after_backward(module, device)
    assert not all(param.grad.is_contiguous() for param in params)
    compare_with_plain("channels_last", params)


def new_scaler(device):
    scaler = torch.amp.GradScaler(device.type, init_scale=LOSS_SCALE, growth_interval=NEVER)
    scaler.scale(torch.ones((), device=device))  # this puts the scale on the device
    return scaler


def step_and_update(scaler, optimizer):
    scaler.step(optimizer)
    scaler.update()


@each_case
@pytest.mark.parametrize("fused", [None, True], ids=["default", "fused"])
def test_grad_scaler(compare, device, name, model, fused):
    algorithm, params = ALGORITHMS[name], parameters(MODELS[model], device)
    optimizers = contenders.optimizers(algorithm, params)
    optimizers[OURS] = algorithm.build(fused_optim, params, fused=fused)
    scalers = {mode: new_scaler(device) for mode in optimizers}
    calls = {
        mode: functools.partial(step_and_update, scalers[mode], optimizer)
        for mode, optimizer in optimizers.items()
    }
    compare(f"GradScaler step and update, ours with fused={fused}", (name, model), calls)
    assert scalers[OURS].get_scale() == LOSS_SCALE, "steps were skipped"
    assert params[0].grad.std() > 0.1, "the gradients have faded"
