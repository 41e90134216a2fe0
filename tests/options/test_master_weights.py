"""`master_weights`: bfloat16 weights and a remainder, which together are a float32."""

import pytest
import torch
from torch import nn

from tests.algorithms import BY_NAME, named
from tests.exact import flat, spacing
from tests.harness import WIDE, Run, bits, cases, only
from tests.kernels.test_kernels import CUDA_BLOCK_SHAPES, VECTOR_SHAPES
from tests.layouts import off_alignment, reverse_strides, with_gaps
from tests.options.formats import (
    SHAPES,
    assert_same_future,
    each_class,
    full_weights,
    saved_states,
    started,
    weight_bits,
)
from tests.options.stepwise import check_steps

EXACT = {"master_weights": True, "state_dtype": torch.float32}


def assert_equals_float32(run, params, grad_layout=None, **options):
    wide = [nn.Parameter(p.detach().float()) for p in params]
    wide_opt = run.algorithm.build(wide, **options)
    run.start(params, **EXACT, **options)
    for _ in range(4):
        run.step(layout=grad_layout)
        for p, q in zip(params, wide, strict=True):
            q.grad = p.grad.to_dense().float()
        wide_opt.step()
    for p, q in zip(params, wide, strict=True):
        assert bits(full_weights(run.opt, p)) == bits(q)
        assert (abs(flat([p]) - flat([q])) <= spacing(flat([q]), torch.bfloat16) / 2).all()
        for key, value in wide_opt.state.get(q, {}).items():
            assert bits(run.opt.state[p][key]) == bits(value), key


@cases("grad_dtype", [None, torch.float32])
def test_with_float32_state_it_is_a_float32_run(run, grad_dtype):
    shapes = [(0,), (), *VECTOR_SHAPES[-6:], *CUDA_BLOCK_SHAPES[:6]]
    assert_equals_float32(run, run.new_params(shapes, torch.bfloat16, grad_dtype))


@each_class
def test_on_every_instruction_set_and_with_an_average(algorithm, instruction_set):
    run = Run(algorithm)
    assert_equals_float32(run, run.new_params(SHAPES, torch.bfloat16), ema_decay=0.9)


@cases("layout", [off_alignment, reverse_strides, with_gaps])
@each_class
def test_in_any_layout(run, layout):
    params = [nn.Parameter(layout(run.values(shape, torch.bfloat16))) for shape in SHAPES]
    assert_equals_float32(run, params, torch.Tensor.contiguous)


@only(named("sgd", "sgd_momentum", "adagrad"))
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_with_sparse_gradients(run):
    def some_rows(grad):
        return (grad * (grad[:, :1] > 0)).to_sparse(1)

    assert_equals_float32(run, run.new_params([(40, 3)], torch.bfloat16), some_rows, weight_decay=0)


@cases("dtype", [*WIDE, torch.complex64])
@each_class
def test_changes_nothing_on_wide_parameters(algorithm, device, dtype):
    with_option = started(algorithm, device, dtype, master_weights=True)
    assert_same_future(started(algorithm, device, dtype), with_option)


@each_class
def test_one_group_may_mix_dtypes(run):
    dtypes = [torch.bfloat16, torch.float32, torch.bfloat16, torch.float64]
    run.start([p for dtype in dtypes for p in run.new_params([(70,)], dtype)], master_weights=True)
    check_steps(run, 3)


@each_class
def test_switched_on_late_it_starts_from_the_visible_weights(algorithm, device):
    run = started(algorithm, device, torch.bfloat16)
    run.step(2)
    run.opt.param_groups[0]["master_weights"] = run.settings["master_weights"] = True
    check_steps(run, 2)


OVERWRITES = {
    "zero": lambda p: p.zero_(),
    "pruning_mask": lambda p: p.mul_(p.abs() > 1),  # leaves zeros of both signs
    "new_values": lambda p: p.copy_(p.flip(-1) / 64),
}


@cases("overwrite", OVERWRITES)
@cases("state_dtype", [None, torch.int8])
@each_class
def test_overwritten_weights_are_the_truth(algorithm, device, state_dtype, overwrite):
    run = started(algorithm, device, torch.bfloat16, master_weights=True, state_dtype=state_dtype)
    run.step(2)
    remainders = run.opt.state[run.params[0]]["master_bits"]
    assert remainders.min() < 0 < remainders.max()
    written = [OVERWRITES[overwrite](p.detach()).clone() for p in run.params]
    run.opt.param_groups[0]["lr"] = 0.0
    run.step()
    assert all(map(torch.equal, run.params, written))
    run.opt.param_groups[0]["lr"] = run.settings["lr"]
    check_steps(run, 1)


def test_infinite_weight_stays_infinite(device):
    run = started(BY_NAME["sgd"], device, torch.bfloat16, master_weights=True, weight_decay=0)
    run.step(2)
    for p in run.params:
        p.detach().mul_(torch.inf)
    before = weight_bits(run)
    run.step()
    assert weight_bits(run) == before


@cases("value", [0.0, torch.inf, -torch.inf, torch.nan])
@cases("where", ["weight", "gradient"])
@each_class
def test_a_few_odd_values_give_the_bits_of_the_general_kernel(algorithm, device, where, value):
    """The CPU's own loop for 8-bit state leaves out its guards until it meets such a value."""
    options = {"master_weights": True, "state_dtype": torch.int8, "weight_decay": 0}
    found = []
    for average in ({}, {"ema_decay": 0.5}):
        run = started(algorithm, device, torch.bfloat16, [(4200,)], **options, **average)
        run.step(2)
        run.set_grads()
        (param,) = run.params
        odd = run.opt.state[param]["master_bits"] < 0
        odd[:1500] = odd[1520:] = False
        assert odd.any()
        (param.detach() if where == "weight" else param.grad)[odd] = value
        run.apply()
        run.step()
        state = saved_states(run.opt)[0]
        found.append([full_weights(run.opt, param), *(state[name] for name in algorithm.buffers)])
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
