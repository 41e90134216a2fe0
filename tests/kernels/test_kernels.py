"""The kernels against the reference and against torch, element by element."""

import pytest
import torch
from torch import nn

import _fused_optim
from _fused_optim import thread_grain, tile
from tests.algorithms import IN_TORCH, named
from tests.exact import by_torch, check_steps
from tests.harness import NARROW, WIDE, Pair, Run, buffer_keys, cases, only, threads
from tests.layouts import assert_filler_intact, off_alignment
from tests.options.formats import FORMATS, SHAPES


def around(*sizes):
    return [(size + off,) for size in sizes for off in (-1, 0, 1)]


VECTOR_SHAPES = [(1,), (2,), *around(4, 8, 16, 32, tile, 2 * tile)]
CUDA_BLOCK_SHAPES = around(1024, 2048, 8192)

# The dtypes of parameter and gradient that kernels are compiled for.
STORAGES = [(dtype, dtype) for dtype in WIDE + NARROW] + [(d, torch.float32) for d in NARROW]
each_storage = cases(("dtype", "grad_dtype"), STORAGES)
each_storage_and_rounding = pytest.mark.parametrize(
    ("dtype", "grad_dtype", "stochastic"),
    [
        pytest.param(dtype, grad, stochastic, id=f"{dtype}-{grad}-{name}".replace("torch.", ""))
        for dtype, grad in STORAGES
        for name, stochastic in [("default", True), ("nearest", False)]
        if stochastic or dtype in NARROW
    ],
)


def ragged(total):
    """Many shapes, most with a partial tile and some empty, that fill `total` elements of tiles."""
    shapes, pattern = [], [1, 0, 17 * tile + 5, tile, 40 * tile - 1, 3 * tile + 1]
    while total > 0:
        size = min(pattern[len(shapes) % len(pattern)], total)
        shapes.append((size,))
        total -= -(-size // tile) * tile
    return shapes


def step_on_threads(run, count):
    with threads(count):
        run.opt.step()


@pytest.mark.every_case
@each_storage_and_rounding
def test_every_instruction_set_agrees_with_the_reference(
    algorithm, instruction_set, dtype, grad_dtype, stochastic
):
    run = Run(algorithm)
    run.start(run.new_params(VECTOR_SHAPES, dtype, grad_dtype), stochastic_rounding=stochastic)
    check_steps(run, 3)


@pytest.mark.every_case
@each_storage_and_rounding
def test_every_device_agrees_with_the_reference(run, dtype, grad_dtype, stochastic):
    params = run.new_params(VECTOR_SHAPES + CUDA_BLOCK_SHAPES, dtype, grad_dtype)
    run.start(params, stochastic_rounding=stochastic)
    check_steps(run, 2)


@only(IN_TORCH)
@cases("dtype", WIDE)
def test_every_instruction_set_follows_torch(algorithm, instruction_set, dtype):
    pair = Pair(algorithm)
    for run in pair:
        run.warm_up(run.new_params(VECTOR_SHAPES, dtype))
    pair.check()


@only(IN_TORCH)
@cases("dtype", NARROW)
def test_every_instruction_set_rounds_the_result_of_torch(algorithm, instruction_set, dtype):
    run = Run(algorithm)
    run.start(run.new_params(VECTOR_SHAPES, dtype))
    check_steps(run, 3, oracle=by_torch)


@cases(
    ("dtype", "grad_dtype"),
    [
        (dtype, grad_dtype)
        for dtype in WIDE + NARROW
        for grad_dtype in WIDE + NARROW
        if (dtype, grad_dtype) not in STORAGES
    ],
)
@only(named("amsgrad", "sgd", "rmsprop_graves"))
def test_gradient_of_a_dtype_that_no_kernel_reads(run, dtype, grad_dtype):
    run.start(run.new_params([(), (3, 5), (tile + 1,)], dtype, grad_dtype))
    check_steps(run, 3)


THREAD_BOUNDARIES = {
    **{f"{size}": [(size,)] for (size,) in around(*(n * thread_grain for n in (1, 2, 3)))},
    **{
        f"ragged{total}": ragged(total)
        for n in (2, 3)
        for total in (n * thread_grain - tile, n * thread_grain, n * thread_grain + tile)
    },
}


@only(named("amsgrad"))  # the most arrays; how work is shared out does not depend on the rule
@cases("dtype", WIDE + NARROW)
@cases("boundary", THREAD_BOUNDARIES)
def test_threads_share_out_every_element_once(algorithm, dtype, boundary):
    run = Run(algorithm)
    run.start(run.new_params(THREAD_BOUNDARIES[boundary], dtype))
    for count in (2, 3, 1):
        check_steps(run, 1, step=lambda count=count: step_on_threads(run, count))


@each_storage
def test_bits_do_not_depend_on_the_thread_count(algorithm, dtype, grad_dtype):
    results = []
    for count in (1, 2, 3):
        run = Run(algorithm)
        shapes = [(thread_grain + 77,), (5,), (0,), (2 * thread_grain - 3,)]
        run.start(run.new_params(shapes, dtype, grad_dtype))
        run.step()
        step_on_threads(run, count)
        results.append(run.stored_bits())
    assert results.count(results[0]) == len(results)


@only(named("amsgrad"))
def test_threads_that_help_each_other_take_every_element_once(algorithm):
    """With more threads than cores, some are late, and the others take their parts."""

    def bits_on(count):
        run = Run(algorithm)
        shapes = [*ragged(2 * thread_grain), (20 * thread_grain + 1,), *ragged(2 * thread_grain)]
        run.start(run.new_params(shapes), max_grad_norm=1.0)
        run.step()
        for _ in range(5):
            step_on_threads(run, count)
        return run.stored_bits()

    assert bits_on(7) == bits_on(2) == bits_on(1)


@each_storage_and_rounding
def test_bits_do_not_depend_on_the_instruction_set(algorithm, dtype, grad_dtype, stochastic):
    results, before = [], _fused_optim.instruction_set()
    try:
        for name in _fused_optim.instruction_sets():
            _fused_optim.use_instruction_set(name)
            run = Run(algorithm)
            params = run.new_params([(3,), (16 * tile + 37,)], dtype, grad_dtype)
            run.warm_up(params, stochastic_rounding=stochastic)
            results.append(run.stored_bits())
    finally:
        _fused_optim.use_instruction_set(before)
    assert results.count(results[0]) == len(results)


@only(named("adamw", "amsgrad", "sgd", "sgd_nesterov"))  # the rules with the most kernels
@cases(
    ("dtype", "options"),
    [(dtype, {}) for dtype in [torch.float64, *NARROW]]
    + [f for f in FORMATS if "ema_decay" not in f[1]],
)
@pytest.mark.every_case
def test_kernels_with_formats_of_their_own_give_the_generic_bits(algorithm, device, dtype, options):
    """With any format but float32, an average takes the generic kernel."""
    results = []
    for average in ({}, {"ema_decay": 0.9}):
        run = Run(algorithm, device)
        run.warm_up(run.new_params(SHAPES, dtype), **options, **average)
        results.append(run.stored_bits())
    for own, generic in zip(*results, strict=True):
        assert own.items() < generic.items()


def bits_at_offsets(run, dtype, grad_dtype, param_offset, grad_offset, state_offset):
    values = [run.values(shape, dtype) for shape in [(3,), (tile + 2,), (2048 + 37,)]]
    params = [nn.Parameter(off_alignment(value, param_offset)) for value in values]
    for p in params:
        p.grad_dtype = grad_dtype
    run.start(params)
    run.step()
    buffers = []
    for state in run.opt.state.values():
        for index, key in enumerate(buffer_keys(state)):
            state[key] = off_alignment(state[key], state_offset * (index + 1))
            buffers.append(state[key])
    run.step(layout=lambda grad: off_alignment(grad, grad_offset))
    for tensor in [*params, *(p.grad for p in params), *buffers]:
        assert_filler_intact(tensor.detach())
    return run.stored_bits()


@each_storage
def test_bits_do_not_depend_on_alignment(algorithm, device, dtype, grad_dtype):
    offsets = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (2, 4, 2), (3, 2, 5)]
    results = [bits_at_offsets(Run(algorithm, device), dtype, grad_dtype, *o) for o in offsets]
    assert [o for o, result in zip(offsets, results, strict=True) if result != results[0]] == []


def test_instruction_set_can_be_chosen(instruction_set):
    assert _fused_optim.instruction_set() == instruction_set


def test_unknown_instruction_set_is_refused():
    before = _fused_optim.instruction_set()
    with pytest.raises(ValueError, match="abacus"):
        _fused_optim.use_instruction_set("abacus")
    assert _fused_optim.instruction_set() == before
