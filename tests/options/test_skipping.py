"""`skip_nonfinite` and `skipped_steps`."""

from math import inf, nan

import pytest
import torch

from tests.algorithms import BY_NAME, named
from tests.harness import NARROW, WIDE, cases, only
from tests.layouts import off_alignment, with_gaps
from tests.optimizers.test_bad_input import everything_in
from tests.optimizers.test_grad_scaler import scaled_steps, with_and_without_fused
from tests.options.formats import (
    EVERYTHING,
    assert_same_future,
    each_class,
    started,
    weight_bits,
)


def assert_skipped(run):
    before, skipped = everything_in(run), run.opt.skipped_steps
    run.opt.step()
    assert everything_in(run) == before
    assert run.opt.skipped_steps == skipped + 1
    assert not run.opt.grad_norm.isfinite()


@cases("earlier_steps", [0, 2])
@cases(
    ("dtype", "options"), [(torch.float32, {"skip_nonfinite": True}), (torch.bfloat16, EVERYTHING)]
)
@pytest.mark.usefixtures("poisoned_allocations")
def test_skipped_step_leaves_no_trace(algorithm, device, dtype, options, earlier_steps):
    spared, hit = (started(algorithm, device, dtype, **options) for _ in range(2))
    for run in (spared, hit):
        run.step(earlier_steps)
    for value in (inf, nan):
        hit.set_grads()
        hit.params[1].grad[5] = value
        assert_skipped(hit)
    assert_same_future(spared, hit)
    assert (spared.opt.skipped_steps, hit.opt.skipped_steps) == (0, 2)
    assert type(hit.opt.skipped_steps) is int


@cases("dtype", [*WIDE, *NARROW, torch.complex64])
@cases("layout", [torch.clone, off_alignment, with_gaps])
def test_one_bad_element_is_found_anywhere(device, dtype, layout):
    run = started(BY_NAME["adam"], device, dtype, [(4099,), (1,)], skip_nonfinite=True)
    run.step()
    for tensor, index, value in [(0, 0, nan), (0, 2048, -inf), (0, -1, inf), (1, 0, nan)]:
        run.set_grads(layout)
        run.params[tensor].grad[index] = value
        assert_skipped(run)


@cases("dtype", [torch.float32, torch.bfloat16])
@only(named("sgd", "sgd_momentum", "adagrad"))
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradient_is_skipped(run, dtype):
    run.start(run.new_params(dtype=dtype), skip_nonfinite=True, weight_decay=0)
    for _ in range(2):
        run.set_grads(torch.Tensor.to_sparse)
        run.params[1].grad._values()[3] = inf
        assert_skipped(run)
        run.step(layout=torch.Tensor.to_sparse)
    assert run.opt.skipped_steps == 2


@cases("bad", [0, 1])
@each_class
def test_one_group_that_asks_makes_all_skip(run, bad):
    first, *others = run.new_params()
    run.warm_up([{"params": [first], "skip_nonfinite": True}, {"params": others}])
    run.params[bad].grad.fill_(nan)
    assert_skipped(run)


@cases("dtype", [torch.float32, *NARROW])
def test_largest_finite_gradients_are_not_skipped(device, dtype):
    run = started(BY_NAME["sgd"], device, dtype, skip_nonfinite=True)
    before = weight_bits(run)
    run.step(layout=lambda grad: grad.fill_(torch.finfo(dtype).max))
    assert run.opt.skipped_steps == 0
    assert weight_bits(run) != before


@each_class
def test_finite_steps_are_as_without_the_option(algorithm, device):
    assert_same_future(started(algorithm, device), started(algorithm, device, skip_nonfinite=True))


def test_clipping_alone_skips_nothing(device):
    run = started(BY_NAME["adam"], device, max_grad_norm=1.0)
    run.set_grads()
    run.params[1].grad[0] = nan
    run.apply()
    assert run.opt.skipped_steps == 0
    assert all(p.isnan().all() for p in run.params)  # as after clip_grad_norm_


@with_and_without_fused
@each_class
def test_agrees_with_a_grad_scaler(algorithm, device, flags):
    plain = started(algorithm, device, **flags)
    skipping = started(algorithm, device, skip_nonfinite=True, **flags)
    assert scaled_steps(skipping, 4, (0, 2)) == scaled_steps(plain, 4, (0, 2))
    assert skipping.stored_bits() == plain.stored_bits()
    # Without `fused`, the scaler does not call step() after an overflow.
    assert skipping.opt.skipped_steps == (2 if flags else 0)


@cases(("period", "warns"), [(1, True), (2, False)])
def test_only_a_long_unbroken_run_of_skipped_steps_warns(device, recwarn, period, warns):
    param = torch.zeros(3, device=device)
    opt = BY_NAME["sgd"].build([param], skip_nonfinite=True)
    for step in range(100):
        param.grad = torch.full_like(param, 1 if step % period else torch.nan)
        opt.step()
    assert any("steps in a row" in str(warning.message) for warning in recwarn) == warns
