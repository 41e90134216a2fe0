"""`ema_decay` and `ema_weights()`."""

import copy

import numpy as np
import pytest
import torch

from tests.algorithms import BY_NAME, named
from tests.exact import flat
from tests.harness import NARROW, WIDE, assert_close, bits, cases, only
from tests.layouts import with_gaps
from tests.options.formats import (
    EVERYTHING,
    assert_same_future,
    each_class,
    started,
    weight_bits,
)
from tests.options.stepwise import check_steps

ADAM = BY_NAME["adam"]


def assert_is_average_of(run, index, records, decay):
    """In the paper's form: a sum that starts at zero, and is corrected at the end."""
    total = 0
    for record in records:
        weights = record[index].numpy()
        total = decay * total + (1 - decay) * weights.astype(np.result_type(weights, np.float64))
    param = run.params[index]
    state = run.opt.state[param]
    assert state["ema_step"] == len(records)
    assert_close(state["ema"], torch.tensor(total / (1 - decay ** len(records))).to(param.dtype))


@cases("dtype", [*WIDE, torch.complex64])
@cases("decay", [0, 0.7, 0.9999])
@each_class
def test_follows_the_papers_formula(run, decay, dtype):
    run.start(run.new_params(dtype=dtype), ema_decay=decay)
    run.step(6)
    for index in range(len(run.params)):
        assert_is_average_of(run, index, run.history[1:], decay)


@cases("dtype", NARROW)
@each_class
def test_average_of_16_bit_weights_is_float32(algorithm, device, dtype):
    check_steps(started(algorithm, device, dtype, ema_decay=0.999), 3)


@each_class
def test_switched_on_late_it_counts_for_each_parameter(run):
    run.warm_up()
    assert not any("ema" in state for state in run.opt.state.values())
    run.opt.param_groups[0]["ema_decay"] = 0.9
    run.step(2, skip=[1])
    run.step(3)
    assert_is_average_of(run, 0, run.history[-5:], 0.9)
    assert_is_average_of(run, 1, run.history[-3:], 0.9)


@each_class
def test_parameter_that_is_not_dense(run):
    run.warm_up([with_gaps(run.values((5, 7))).requires_grad_()], ema_decay=0.8)
    assert_is_average_of(run, 0, run.history[1:], 0.8)


@only(named("sgd", "sgd_momentum", "adagrad"))
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_rows_that_a_sparse_gradient_leaves_out_are_averaged_too(run):
    run.start(run.new_params([(40, 3)]), ema_decay=0.8, weight_decay=0)
    run.step(4, layout=lambda grad: (grad * (grad[:, :1] > 0)).to_sparse(1))
    assert_is_average_of(run, 0, run.history[1:], 0.8)


@cases(
    ("dtype", "options"),
    [(dtype, {}) for dtype in WIDE + NARROW]
    + [(dtype, {"stochastic_rounding": False}) for dtype in NARROW]
    + [(torch.bfloat16, {"master_weights": True, "state_dtype": torch.int8})],
)
def test_averaging_changes_no_bit_of_the_weights(algorithm, device, dtype, options):
    plain = started(algorithm, device, dtype, **options)
    averaged = started(algorithm, device, dtype, ema_decay=0.9, **options)
    for run in (plain, averaged):
        run.step(3)
    for want, got in zip(plain.stored_bits(), averaged.stored_bits(), strict=True):
        assert {key: got[key] for key in want} == want


@cases("dtype", WIDE + NARROW)
@each_class
def test_block_holds_the_average_and_then_restores_every_bit(algorithm, device, dtype):
    options = EVERYTHING | {"master_weights": dtype != torch.float16}
    undisturbed, swapped = (started(algorithm, device, dtype, **options) for _ in range(2))
    for run in (undisturbed, swapped):
        run.step(3)
    addresses = [p.data_ptr() for p in swapped.params]
    with swapped.opt.ema_weights():
        for p in swapped.params:
            assert bits(p) == bits(swapped.opt.state[p]["ema"].to(dtype))
        assert weight_bits(swapped) != weight_bits(undisturbed)
    assert swapped.stored_bits() == undisturbed.stored_bits()
    assert [p.data_ptr() for p in swapped.params] == addresses
    assert_same_future(undisturbed, swapped)


@each_class
def test_exception_restores_the_weights(run):
    run.warm_up(ema_decay=0.9)
    before = run.stored_bits()
    with pytest.raises(KeyboardInterrupt), run.opt.ema_weights():
        raise KeyboardInterrupt
    assert run.stored_bits() == before
    check_steps(run, 1)


@each_class
def test_step_inside_raises_also_after_a_nested_block(run):
    run.warm_up(ema_decay=0.9)
    before = run.stored_bits()
    with run.opt.ema_weights():
        averages = weight_bits(run)
        with run.opt.ema_weights():
            assert weight_bits(run) == averages
        with pytest.raises(RuntimeError, match="inside ema_weights"):
            run.opt.step()
        assert weight_bits(run) == averages
    assert run.stored_bits() == before


@only([ADAM])
class TestWhichWeightsAreSwapped:
    def test_not_those_without_an_average(self, run):
        averaged, idle, other = run.new_params()
        run.start([{"params": [averaged, idle], "ema_decay": 0.9}, {"params": [other]}])
        run.step(3, skip=[1])
        before = weight_bits(run)
        with run.opt.ema_weights():
            assert list(map(bytes.__eq__, weight_bits(run), before)) == [False, True, True]

    def test_not_those_of_a_group_that_has_stopped_averaging(self, run):
        run.warm_up([{"params": [p]} for p in run.new_params()], ema_decay=0.9)
        run.opt.param_groups[1]["ema_decay"] = None
        run.step(3)
        before = flat([run.params[1]])
        with run.opt.ema_weights():
            np.testing.assert_array_equal(flat([run.params[1]]), before)


def test_copy_made_inside_the_block_is_not_stuck_in_it(device):
    run = started(ADAM, device, ema_decay=0.9)
    run.step(2)
    with run.opt.ema_weights():
        copied = copy.deepcopy(run.opt)
    run.opt = copied
    check_steps(run, 1)


def test_swap_reaches_a_lazily_conjugated_parameter(run):
    param = torch.nn.Parameter(run.values((8,), torch.complex64).conj())
    run.start([param], ema_decay=0.9)
    run.step(2)
    before = param.detach().clone()
    with run.opt.ema_weights():
        assert torch.equal(param, run.opt.state[param]["ema"])
    assert torch.equal(param, before)
