"""torch.amp.GradScaler. With `fused=True` it leaves unscaling and skipping to the kernel."""

import pytest
import torch
from torch import nn

from tests.algorithms import ONE_PER_CLASS
from tests.harness import NARROW, SHAPES, Run, assert_close, bits, cases, only
from tests.layouts import reverse_strides, with_gaps

SCALE = 1024.0

with_and_without_fused = cases("flags", [{}, {"fused": True}])


def scaled_steps(run, count, overflow_at=(), before_step=None, layout=None):
    """Returns the scale at the end."""
    scaler = torch.amp.GradScaler(run.device.type, init_scale=SCALE)
    for index in range(count):
        run.set_grads()
        params = [p for p in run.params if p.grad is not None]
        loss = sum((p * p.grad).sum() for p in params)  # has the same gradients
        run.opt.zero_grad()
        scaler.scale(loss).backward()
        if index in overflow_at:
            end = -(index % 2)  # the very first element, or the very last
            params[end].grad.view(-1)[end] = float("inf")
        if layout:
            for p in params:
                p.grad = layout(p.grad)
        if before_step:
            before_step(scaler, run)
        scaler.step(run.opt)
        scaler.update()
        run.record()
    return scaler.get_scale()


def unscale(scaler, run):
    scaler.unscale_(run.opt)


def unscale_and_clip(scaler, run):
    scaler.unscale_(run.opt)
    nn.utils.clip_grad_norm_(run.params, 10.0)


def assert_same_gradients(pair):
    for got, want in zip(pair.ours.params, pair.torch.params, strict=True):
        assert_close(got.grad, want.grad)


@with_and_without_fused
@cases("before_step", [None, unscale, unscale_and_clip])
@cases("overflow_at", [(0,), (0, 1), (2,), (3,)])
@pytest.mark.usefixtures("poisoned_allocations")
def test_overflow_skips_weights_state_and_count(uneven_pair, overflow_at, before_step, flags):
    for run in uneven_pair:
        run.start(**flags)
        assert scaled_steps(run, 6, overflow_at, before_step) == SCALE / 2 ** len(overflow_at)
    uneven_pair.check()
    uneven_pair.check_checkpoint()


@with_and_without_fused
@cases("dtype", [torch.float32, torch.float16])
@cases("earlier_steps", [0, 2])
@only(ONE_PER_CLASS)
def test_skipped_step_leaves_no_trace(run, earlier_steps, dtype, flags):
    run.start(run.new_params(dtype=dtype, grad_dtype=torch.float32), **flags)
    run.step(earlier_steps)
    before, states = run.stored_bits(), len(run.opt.state)
    scaled_steps(run, 1, overflow_at=[0])
    assert run.stored_bits() == before
    assert len(run.opt.state) == states


@with_and_without_fused
@cases("maximize", [False, True])
def test_gradients_are_left_unscaled_after_a_scaled_step(pair, maximize, flags):
    for run in pair:
        run.start(maximize=maximize, **flags)
        scaled_steps(run, 2)
    pair.check()
    assert_same_gradients(pair)


@with_and_without_fused
@cases("layout", [reverse_strides, with_gaps])
@only(ONE_PER_CLASS, "pair")
def test_gradient_in_another_layout_is_unscaled_once(pair, layout, flags):
    for run in pair:
        run.start(**flags)
        scaled_steps(run, 4, overflow_at=[2], layout=layout)
    pair.check()
    assert_same_gradients(pair)


@with_and_without_fused
@only([a for a in ONE_PER_CLASS if a.fused_class._algorithm.takes_sparse], "pair")
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradient_is_unscaled_and_skipped(pair, flags):
    for run in pair:
        run.start(weight_decay=0, **flags)
        scaled_steps(run, 4, overflow_at=[0, 2], layout=torch.Tensor.to_sparse)
    pair.check()
    assert_same_gradients(pair)


@cases("dtype", NARROW)
@cases("grad_dtype", [None, torch.float32])
@only(ONE_PER_CLASS)
def test_kernel_unscales_the_gradients_of_16_bit_parameters(algorithm, device, dtype, grad_dtype):
    """Through the attributes that a GradScaler sets, as it cannot check bfloat16 on a GPU."""
    plain, scaled = Run(algorithm, device), Run(algorithm, device)
    for run in (plain, scaled):
        params = run.new_params([*SHAPES, (131,)], dtype, grad_dtype)
        run.start(params, fused=True, stochastic_rounding=False)
    scaled.opt.grad_scale = torch.tensor(SCALE, device=device)
    scaled.opt.found_inf = torch.tensor(0.0, device=device)
    plain.step(3)
    scaled.step(3, layout=lambda grad: grad * SCALE)
    assert scaled.stored_bits() == plain.stored_bits()
    assert [bits(p.grad) for p in scaled.params] == [bits(p.grad) for p in plain.params]


@only(ONE_PER_CLASS, "pair")
def test_scale_may_be_none_and_found_inf_the_integer_zero(pair):
    for run in pair:
        run.start(fused=True)
    pair.ours.opt.grad_scale, pair.ours.opt.found_inf = None, 0
    for run in pair:
        run.step(2)
    pair.check()


@cases("flags", [{}, {"fused": False}, {"foreach": True}, {"fused": True}])
@only(ONE_PER_CLASS)
def test_only_an_explicit_fused_takes_over_from_the_scaler(run, flags):
    """Lightning refuses to clip gradients once this attribute is set."""
    run.start(**flags)
    assert getattr(run.opt, "_step_supports_amp_scaling", False) == flags.get("fused", False)
