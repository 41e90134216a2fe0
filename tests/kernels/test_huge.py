"""Sizes and offsets past 2^31."""

import os

import pytest
import torch

import fused_optim

pytestmark = [pytest.mark.slow, pytest.mark.needs_real_gpu("takes minutes on the stand-in")]

SIZE = 2**31 + 4099


def free_bytes(device):
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def test_every_element_of_a_huge_tensor_is_updated_once(device):
    if free_bytes(device) < 5 * SIZE:
        pytest.skip("needs 10 GiB to spare")
    param = torch.ones(SIZE, dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    marked = torch.tensor([0, 2**30, 2**31 - 1, 2**31, SIZE - 1], device=device)
    param.grad[marked] = torch.arange(2, 7).to(param)
    fused_optim.SGD([param], lr=0.5).step()
    assert param[marked].tolist() == [0, -0.5, -1, -1.5, -2]
    param[marked] = 0.5
    assert [float(extreme) for extreme in param.aminmax()] == [0.5, 0.5]
