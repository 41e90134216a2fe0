"""Our CPU step against DeepSpeedCPUAdam, which is what CPU offload runs today."""

import pytest
import torch
from torch import nn

import fused_optim
from benchmarks.contenders import OURS

TABLE = "CPU offload"
THEIRS = "DeepSpeedCPUAdam"
SIZE = 2**26  # ZeRO steps a few flat partitions, far larger than any cache


@pytest.fixture
def deepspeed_adam(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("offloaded steps run on the CPU")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return pytest.importorskip("deepspeed.ops.adam").DeepSpeedCPUAdam


def partition(dtype):
    param = nn.Parameter(torch.randn(SIZE).to(dtype))
    param.grad = torch.randn(SIZE).to(dtype)
    return param


def test_float32(compare, deepspeed_adam):
    params = [partition(torch.float32)]
    theirs = deepspeed_adam(params, weight_decay=0.01)
    compare(TABLE, ("float32",), {OURS: fused_optim.AdamW(params).step, THEIRS: theirs.step})


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_bfloat16_with_master_weights(compare, deepspeed_adam, state_dtype):
    """Each side ends with the bfloat16 weights that go back to the GPU."""
    weights, master = partition(torch.bfloat16), partition(torch.float32)
    ours = fused_optim.AdamW([weights], master_weights=True, state_dtype=state_dtype)
    theirs, copy = deepspeed_adam([master], weight_decay=0.01), torch.empty_like(weights.data)

    def step_and_copy():
        theirs.step()
        copy.copy_(master.data)

    case = ("bfloat16, master bits,", state_dtype, "state")
    compare(TABLE, case, {OURS: ours.step, THEIRS: step_and_copy})
