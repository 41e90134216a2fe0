"""`state_dtype`, one step at a time."""

from math import inf, nan

import pytest
import torch
from torch import nn

import _fused_optim
from _fused_optim import block, least_coded_size, thread_grain, tile
from fused_optim._state import codec
from fused_optim._state.quantized import QuantizedState
from tests.algorithms import BY_NAME, ONE_PER_CLASS, named, with_buffers
from tests.harness import NARROW, WIDE, bits, cases, only, threads
from tests.kernels.test_kernels import around
from tests.layouts import (
    assert_filler_intact,
    channels_last,
    off_alignment,
    reverse_strides,
    with_gaps,
)
from tests.options.formats import (
    FORMATS,
    SHAPES,
    STATE_DTYPES,
    assert_same_future,
    each_class,
    saved_states,
    started,
)
from tests.options.stepwise import check_steps

ADAM = BY_NAME["adam"]
INT8 = {"state_dtype": torch.int8}
each_class_with_codes = only(
    named("adamw", "sgd_momentum", "rmsprop_momentum", "adadelta", "adamax", "radam")
)


@cases("state_dtype", STATE_DTYPES)
@cases("dtype", WIDE + NARROW)
def test_every_rule_agrees_with_the_reference(algorithm, device, dtype, state_dtype):
    shapes = [(block + 1,), (least_coded_size + 1,)]
    check_steps(started(algorithm, device, dtype, shapes, state_dtype=state_dtype), 3)


@cases(("dtype", "options"), FORMATS)
@only(named("adamw", "rmsprop_graves"))
def test_sizes_around_every_boundary(algorithm, device, dtype, options):
    edges = [tile, block, 1024, 2048]
    coded_edges = [least_coded_size + edge for edge in (0, *edges)]
    shapes = [(0,), (), *around(*edges, *coded_edges)]
    options = {key: value for key, value in options.items() if key != "max_grad_norm"}
    check_steps(started(algorithm, device, dtype, shapes, **options), 2)


@cases("dtype", [torch.float32, *NARROW])
@each_class
def test_bfloat16_state_may_round_to_nearest(algorithm, device, dtype):
    options = {"state_dtype": torch.bfloat16, "stochastic_rounding": False}
    check_steps(started(algorithm, device, dtype, **options), 2)


@cases("dtype", NARROW)
@each_class
def test_float32_gradients_of_16_bit_parameters(run, dtype):
    run.start(run.new_params(SHAPES, dtype, torch.float32), **INT8)
    check_steps(run, 2)


@cases("layout", [off_alignment, reverse_strides, with_gaps])
@cases(("dtype", "options"), FORMATS)
@only([ADAM])
def test_misaligned_transposed_and_gapped_parameters(run, dtype, options, layout):
    run.start([nn.Parameter(layout(run.values(shape, dtype))) for shape in SHAPES], **options)
    check_steps(run, 2)
    check_steps(run, 1, layout=lambda grad: off_alignment(grad, 3))
    for param in run.params:
        assert_filler_intact(param.detach())


@cases(("dtype", "options"), FORMATS)
def test_misaligned_state_gives_the_same_bits(device, dtype, options):
    aligned, shifted = runs = [started(ADAM, device, dtype, **options) for _ in range(2)]
    for run in runs:
        run.step()
    state = shifted.opt.state[shifted.params[0]]
    arrays = [key for key, value in state.items() if value.dim()]
    holders = [(vars(state[k]), part) for k in arrays for part in vars(state[k])]
    holders += [(state, key) for key in arrays if not vars(state[key])]
    for offset, (holder, key) in enumerate(holders, 1):
        holder[key] = off_alignment(holder[key], offset)
    assert_same_future(aligned, shifted)
    for holder, key in holders:
        assert_filler_intact(holder[key])


@cases("layout", [channels_last, reverse_strides, with_gaps])
@each_class
def test_layout_may_change_between_steps(algorithm, device, layout):
    options = INT8 | {"master_weights": True, "ema_decay": 0.9}
    run = started(algorithm, device, torch.bfloat16, [(9, 8, 7, 10)], **options)
    run.step()
    for change in (layout, torch.Tensor.contiguous):
        run.params[0].data = change(run.params[0].data)
        check_steps(run, 1)


@cases("old", [None, *STATE_DTYPES])
@cases("new", [None, *STATE_DTYPES])
def test_state_dtype_may_change_between_steps(device, old, new):
    run = started(ADAM, device, state_dtype=old)
    run.step(2)
    run.opt.param_groups[0]["state_dtype"] = new
    run.step()
    run.settings["state_dtype"] = new
    check_steps(run, 1)
    assert run.opt.state[run.params[0]]["step"] == 4


def bits_after_steps(algorithm, dtype, shapes, options, thread_count=1):
    run = started(algorithm, "cpu", dtype, shapes, **options)
    with threads(thread_count):
        run.step(2)
    return run.stored_bits()


@cases(("dtype", "options"), FORMATS)
@each_class
def test_instruction_sets_give_the_same_bits(algorithm, instruction_set, dtype, options):
    got = bits_after_steps(algorithm, dtype, SHAPES[:2], options)
    names = _fused_optim.instruction_sets()
    _fused_optim.use_instruction_set(names[names.index(instruction_set) - 1])
    assert got == bits_after_steps(algorithm, dtype, SHAPES[:2], options)


@cases(("dtype", "options"), FORMATS)
@only(named("adamw_amsgrad", "adamax"))
def test_threads_give_the_same_bits(algorithm, dtype, options):
    shapes = [(5,), *around(thread_grain)]
    serial, *parallel = (bits_after_steps(algorithm, dtype, shapes, options, n) for n in (1, 2, 3))
    assert parallel == [serial, serial]


@cases("state_dtype", STATE_DTYPES)
@each_class
def test_complex_parameters_keep_their_usual_state(algorithm, device, state_dtype):
    narrow = started(algorithm, device, torch.complex64, state_dtype=state_dtype)
    assert_same_future(started(algorithm, device, torch.complex64), narrow)


@only(named("sgd", "sgd_momentum", "adagrad"))
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients(run):
    run.start(run.new_params([(600, 8)]), weight_decay=0, **INT8)
    check_steps(run, 3, layout=lambda grad: (grad * (grad[:, :1] > 0)).to_sparse(1))


def spread_over_many_octaves(grad):
    exponents = torch.arange(grad.numel(), device=grad.device) % 37 - 24
    return grad * 2.0**exponents


@each_class_with_codes
def test_values_below_the_range_of_their_block(algorithm, device):
    run = started(algorithm, device, shapes=[(least_coded_size + 5,)], weight_decay=0, **INT8)
    run.settings["lr"] = run.opt.param_groups[0]["lr"] = 1e-4
    check_steps(run, 3, layout=spread_over_many_octaves)


@each_class_with_codes
def test_checkpoints_codec_gives_back_the_codes_of_the_kernels(algorithm, device):
    run = started(algorithm, device, shapes=[(least_coded_size + 5,)], weight_decay=0, **INT8)
    run.step(2, layout=spread_over_many_octaves)
    (param,) = run.params
    param.grad[:3] = torch.tensor([nan, inf, -inf])
    run.apply()
    for name in algorithm.buffers:
        codes, scales = run.opt.state[param][name].codes, run.opt.state[param][name].scales
        assert scales.numel() == least_coded_size // block + 1
        for dtype in (torch.bfloat16, torch.float32):
            again = codec.zeros(param, codes.dtype)
            codec.encode(codec.decode(codes, scales).to(dtype), *again)
            assert list(map(bits, again)) == [bits(codes), bits(scales)]


def test_kernels_decode_every_code_as_checkpoints_do(device):
    """With a momentum of 1 and no gradient, SGD takes the decoded buffer off the weights."""
    codes = torch.arange(256, dtype=torch.uint8).view(torch.int8).repeat(16).to(device)
    scales = torch.linspace(0, 1900, 16).short().repeat_interleave(256 // block).to(device)
    param = torch.zeros(codes.shape, device=device)
    param.grad = torch.zeros_like(param)
    opt = BY_NAME["sgd"].build([param], lr=1.0, momentum=1.0, weight_decay=0, **INT8)
    opt.state[param] = {"momentum_buffer": QuantizedState(codes, scales)}
    expected = -codec.decode(codes, scales).float()
    opt.step()
    assert torch.equal(param, expected)


def test_worked_example_of_the_format(device):
    """The one in csrc/formats/blocks.h."""
    values = torch.tensor([-0.4, 1.0, 0, 2.0**-20, inf], device=device)
    codes, scales = codec.zeros(values, torch.int8)
    codec.encode(values, codes, scales)
    assert (codes.view(torch.uint8).tolist(), scales.tolist()) == (
        [128 + 115, 126, 0, 0, 127],
        [890],
    )
    assert codec.decode(codes, scales).tolist() == [-0.40625, 1, 0, 0, inf]


@each_class_with_codes
def test_each_block_has_a_scale_of_its_own(algorithm, device):
    calm, loud = runs = [started(algorithm, device, **INT8) for _ in range(2)]
    for run in runs:
        run.set_grads()
    loud.params[0].grad[0, block : 2 * block] *= 1e12
    for run in runs:
        run.apply()
    for name in algorithm.buffers:
        want, got = (saved_states(run.opt)[0][name].flatten() for run in runs)
        assert torch.equal(got[:block], want[:block])
        assert torch.equal(got[2 * block :], want[2 * block :])
    assert calm.stored_bits() != loud.stored_bits()


@cases("value", [nan, inf])
@cases("dtype", [torch.float32, torch.bfloat16])
@only(with_buffers(ONE_PER_CLASS) + named("adam", "rmsprop_momentum"))
def test_one_bad_gradient_stays_in_its_element(algorithm, device, dtype, value):
    _, hit = runs = [started(algorithm, device, dtype, **INT8) for _ in range(2)]
    others = torch.ones(SHAPES[0], dtype=torch.bool, device=device)
    others[0, 70] = False
    for run, bad in zip(runs, (1.0, value), strict=True):
        run.step()
        run.set_grads()
        run.params[0].grad[0, 70] = bad
        run.apply()
        run.step(2)
    assert torch.equal(hit.params[0].isfinite(), others)
    for name in algorithm.buffers:
        assert saved_states(hit.opt)[0][name][others].isfinite().all()
    # Its neighbour in a pair shares its rounding noise, and so may round the other way.
    others[0, 71] = False
    want, got = (run.params[0][others] for run in runs)
    assert torch.equal(got, want)


@cases(
    ("master_weights", "with_weights", "limit"),
    [(False, False, 2.15), (True, True, 8.2), (False, True, 6.2)],
)
def test_bytes_per_parameter(device, master_weights, with_weights, limit):
    shapes = [(128, 384), (384,), (128, 128), (128,)]
    run = started(ADAM, device, torch.bfloat16, shapes, master_weights=master_weights, **INT8)
    run.step(2)
    held = [value for state in run.opt.state.values() for value in state.values()]
    held += [t for p in run.params for t in (p, p.grad)] * with_weights
    total = sum(tensor.untyped_storage().nbytes() for tensor in held)
    assert total / sum(p.numel() for p in run.params) <= limit
