"""The range and the accuracy of the gradients' norm."""

import math

import pytest
import torch

import fused_optim
from tests.harness import NARROW, cases

FLOAT_SUMMED = [torch.float32, *NARROW]


def params_with(grads):
    params = [torch.zeros_like(grad) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def norm_of(grads):
    opt = fused_optim.SGD(params_with(grads), lr=0.0, max_grad_norm=1.0)
    opt.step()
    return opt._status.grad_norm.item()  # in float64, which `grad_norm` rounds


def exact_norm(grads):
    return math.sqrt(math.fsum(x * x for grad in grads for x in grad.double().tolist()))


def normal(sizes, dtype, device):
    rng = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=rng).to(device, dtype) for size in sizes]


@cases("dtype", [torch.float32, torch.bfloat16])
@cases("scale", [1e-13, 1e-19, 1e-21, 1e-24, 1e-38])
def test_tiny_gradients_do_not_underflow(device, dtype, scale):
    grads = [grad * scale for grad in normal([5000, 3], dtype, device)]
    assert norm_of(grads) == pytest.approx(exact_norm(grads), rel=1e-6, abs=0)


@cases("dtype", [torch.float32, torch.bfloat16])
@cases("index", [0, 1, 6, 4095, 65_535, 65_536, 69_999])
def test_one_tiny_gradient_among_zeros_counts(device, dtype, index):
    grad = torch.zeros(70_000, dtype=dtype, device=device)
    grad[index] = -(2.0**-100)
    assert norm_of([grad]) == 2.0**-100


@cases("dtype", FLOAT_SUMMED)
@cases("wide", [torch.float64, torch.complex128])
def test_float64_beside_narrower_parameters_is_clipped_in_float64(device, dtype, wide):
    grads = normal([20_000, 77], dtype, device)
    params = params_with([*grads, torch.ones(1, dtype=wide, device=device)])
    fused_optim.SGD(params, lr=1.0, max_grad_norm=1.0).step()
    norm = math.hypot(exact_norm(grads), 1)
    assert params[-1].item() == pytest.approx(-1 / (norm + 1e-6), rel=1e-13, abs=0)


@cases("dtype", FLOAT_SUMMED)
def test_order_of_the_tensors_changes_only_the_last_bits_of_a_float64(device, dtype):
    """Ranks that list their parameters differently must still clip alike."""
    grads = normal([70_001, 5, 16_384, 999, 33_333], dtype, device)
    orders = [grads, grads[::-1], grads[2:] + grads[:2], grads[1::2] + grads[::2]]
    first, *others = map(norm_of, orders)
    assert others == pytest.approx([first] * 3, rel=1e-14, abs=0)
