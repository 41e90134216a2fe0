"""FSDP2's CPUOffloadPolicy: the model computes on a GPU, and the step runs on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import fused_optim
from tests.explained import explained
from tests.harness import cases
from tests.regression import batches, loss_of, new_model


@pytest.fixture
def mesh(device, monkeypatch):
    """Of one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device.type, (1,))
    dist.destroy_process_group()


def offloaded(model, mesh):
    policy = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, offload_policy=policy)
    return model


@cases(
    ("dtype", "options"),
    [
        (torch.float32, {"max_grad_norm": 0.1, "skip_nonfinite": True}),
        (torch.bfloat16, {"master_weights": True, "state_dtype": "int8"}),
    ],
)
def test_offloaded_run_is_the_ordinary_one(mesh, device, dtype, options):
    losses = []
    for model in (new_model(dtype).to(device), offloaded(new_model(dtype), mesh)):
        opt = fused_optim.AdamW(model.parameters(), lr=0.01, eps=0.01, ema_decay=0.8, **options)
        for batch in batches(dtype, device):
            (loss := loss_of(model, batch)).backward()
            opt.step()
            opt.zero_grad()
        with torch.no_grad(), opt.ema_weights(model):
            losses.append([loss.item(), loss_of(model, batch).item()])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert all(row["Path"].startswith("CPU kernel") for row in explained(opt))


@pytest.mark.parametrize("device", [pytest.param(torch.device("cuda"), marks=pytest.mark.cuda)])
def test_step_in_backward_is_refused(mesh):
    opt = fused_optim.AdamW(offloaded(new_model(), mesh).parameters())
    with pytest.raises(RuntimeError, match="CPU offload"):
        fused_optim.step_in_backward(opt)
