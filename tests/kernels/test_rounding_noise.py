"""Rounding noise is equal for equal tensors, and independent for tensors that differ."""

import math

import numpy as np
import torch
from torch import nn

import fused_optim
from tests.exact import flat
from tests.harness import NARROW, Run, cases
from tests.kernels.test_precision import (
    DRAWS,
    assert_uncorrelated,
    constant,
    each_grad_dtype,
    each_narrow,
)
from tests.options.formats import FORMATS, SHAPES, each_class

# 1,024 different pairs of numbers, which both 16-bit formats hold exactly.
PAIRS = 1 + torch.cartesian_prod(torch.arange(32), torch.arange(32)) / 128


@each_class
@cases(("dtype", "options"), [*[(dtype, {}) for dtype in NARROW], *FORMATS])
def test_copies_stay_equal_in_optimizers_that_list_them_differently(run, dtype, options):
    """As on DDP ranks, and with a tied embedding on two pipeline stages."""
    other = Run(run.algorithm, run.device)
    run.start(run.new_params(SHAPES, dtype), **options)
    copies = [nn.Parameter(param.detach().clone()) for param in run.params]
    idle = other.new_params([(5,)], dtype)
    other.start([{"params": idle + copies[:0:-1]}, {"params": copies[:1]}], **options)
    for _ in range(4):
        run.set_grads()
        for param, copy in zip(run.params, copies, strict=True):
            copy.grad = param.grad.clone()
        run.apply()
        other.apply()
    assert other.stored_bits()[:0:-1] == run.stored_bits()
    assert not torch.equal(run.history[0][0], run.history[-1][0])


def assert_binomial(rounded_up, chances):
    error = math.sqrt(np.sum(chances * (1 - chances)))
    assert abs(rounded_up.sum() - chances.sum()) < 5 * error


@each_narrow
@each_grad_dtype
@cases("differing", ["weights", "gradients"])
@cases("index", [0, 1])
def test_rounding_is_unbiased_across_tensors(device, dtype, grad_dtype, differing, index):
    """One element of each of many tensors, in one step: neither index nor step count differs."""
    unit = torch.finfo(dtype).eps
    params = [constant(1, -1, dtype, device, 2, grad_dtype) for _ in PAIRS]
    for param, pair in zip(params, PAIRS, strict=True):
        if differing == "weights":
            param.detach().copy_(pair)
        else:
            param.grad.copy_(-pair)
    before = flat(params)[index::2]
    fused_optim.SGD(params, lr=unit / 4).step()
    moved = (flat(params)[index::2] - before) / unit
    assert set(moved) == {0, 1}
    assert_binomial(moved, -flat(param.grad for param in params)[index::2] / 4)


@cases("dtype", [torch.float32, torch.bfloat16])
def test_rounding_of_state_is_unbiased_across_tensors(device, dtype):
    params = [constant(1, 0, dtype, device, 2) for _ in PAIRS]
    for param, pair in zip(params, PAIRS, strict=True):
        param.grad.copy_(pair)
    opt = fused_optim.Adam(params, betas=(0.3, 0.9), state_dtype=torch.bfloat16)
    opt.step()
    unit = 2**-8  # between 0.5 and 1
    exact = 0.7 * flat(param.grad for param in params)[::2] / unit
    stored = flat(opt.state[param]["exp_avg"] for param in params)[::2] / unit
    assert_binomial(stored - np.floor(exact), exact % 1)


@each_narrow
@each_grad_dtype
def test_noise_is_uncorrelated_between_tensors_that_differ_little(device, dtype, grad_dtype):
    """Each weight moves halfway to the next number, so that each rounding is a fair coin."""
    unit = torch.finfo(dtype).eps
    starts = [(1, -1), (1 + unit, -1), (1 + 2 * unit, -1), (-1, 1), (2, -2), (4, -4), (1.5, 1)]
    params = [constant(weight, grad, dtype, device, DRAWS, grad_dtype) for weight, grad in starts]
    fused_optim.SGD(params, lr=unit / 2).step()
    assert_uncorrelated(
        [flat([p]) != weight for p, (weight, _) in zip(params, starts, strict=True)]
    )
