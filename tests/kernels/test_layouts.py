"""Sizes, memory layouts and dtypes."""

import pytest
import torch
from torch import nn

from tests.algorithms import IN_TORCH
from tests.harness import NARROW, SHAPES, TOLERANCE, WIDE, assert_close, cases, only
from tests.layouts import (
    assert_filler_intact,
    broadcast,
    channels_last,
    off_alignment,
    reverse_strides,
    with_gaps,
)


@cases("dtype", WIDE)
def test_every_element_is_updated_whatever_the_length(pair, dtype):
    lengths = [1, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 1025, 65536, 65537]
    for run in pair:
        run.warm_up(run.new_params([(), *[(n,) for n in lengths]], dtype))
    pair.check()


@cases("dtype", NARROW)
def test_half_precision_updates_both_vector_body_and_tail(pair, dtype):
    for run in pair:
        # Torch gets float32 arithmetic on the same rounded inputs.
        own_dtype = torch.float32 if run.is_torch else dtype
        run.start([nn.Parameter(run.values(n, dtype).to(own_dtype)) for n in (3, 64, 133)])
        for _ in range(3):  # one sign, so that three updates outgrow the tolerance
            for p in run.params:
                p.grad = run.values(p.shape, dtype).abs().to(own_dtype)
            run.apply()
    for got, want in zip(pair.ours.params, pair.torch.params, strict=True):
        assert_close(got.float(), want, tolerance=TOLERANCE[dtype])


def test_hundreds_of_tensors_are_all_updated(pair):
    for run in pair:
        run.start(run.new_params([(1 + n % 5,) for n in range(330)]))
        run.step(2)
    pair.check(state=False)


def test_empty_tensors_and_groups_do_not_hide_their_neighbours(pair):
    for run in pair:
        mixed = run.new_params([(0,), (5,), (0, 3), *[(2,), (0,)] * 20, (4, 0)])
        groups = [[], mixed, run.new_params([(0,)]), run.new_params([(9,)])]
        run.warm_up([{"params": params} for params in groups])
    pair.check()


def test_each_of_many_groups_has_its_own_settings(pair):
    for run in pair:
        params = run.new_params([(5,)] * 20)
        run.warm_up([{"params": [p], "lr": 0.005 * (n + 1)} for n, p in enumerate(params)])
    pair.check()


@cases("layout", [channels_last, reverse_strides, with_gaps])
def test_parameters_keep_their_layout(pair, layout):
    for run in pair:
        run.warm_up([nn.Parameter(layout(run.values(shape))) for shape in SHAPES])
    pair.check()
    for got, want in zip(pair.ours.params, pair.torch.params, strict=True):
        assert got.stride() == want.stride()
        assert_filler_intact(got.detach())


@cases("layout", [channels_last, reverse_strides, with_gaps, broadcast, off_alignment])
def test_gradient_stored_differently_from_its_parameter(pair, layout):
    for run in pair:
        run.warm_up()
        run.step(2, layout=layout)
        run.step()
    pair.check()


def test_stride_of_a_dimension_of_length_one_means_nothing(pair):
    for run in pair:
        run.start([nn.Parameter(run.values(12).as_strided((3, 1, 4), (4, 1, 1)))])
        run.step(3, layout=lambda grad: grad.contiguous().as_strided((3, 1, 4), (4, 99, 1)))
    pair.check()


def test_misaligned_views_of_a_flat_buffer_stay_in_bounds(pair):
    for run in pair:
        pieces = run.values((160,)).split([1, 33, 1, 67, 3, 18, 37])
        for gap in pieces[0::2]:
            run.retire(gap)
        run.start([nn.Parameter(piece) for piece in pieces[1::2]])
        run.step(3, layout=off_alignment)
    pair.check()


def test_one_group_may_mix_dtypes(pair):
    dtypes = [torch.bfloat16, torch.float32, torch.float64, torch.float32]
    for run in pair:
        run.warm_up([nn.Parameter(run.values((5,), dtype)) for dtype in dtypes])
    pair.check()


def test_one_group_may_mix_devices(pair):
    for run in pair:
        run.warm_up([*run.new_params(), nn.Parameter(run.values((5,)).cpu()), *run.new_params()])
    pair.check()


@cases("dtype", [torch.complex64, torch.complex128])
def test_complex_parameters_act_as_pairs_of_reals(pair, dtype):
    for run in pair:
        run.warm_up(run.new_params(dtype=dtype))
    pair.check()


@only(
    [algorithm for algorithm in IN_TORCH if algorithm.fused_class._algorithm.takes_sparse], "pair"
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradient_with_repeated_rows(pair):
    for run in pair:
        run.start(run.new_params([(9, 4)]), weight_decay=0)
        for rows in [[1, 4, 1], [0, 4, 4], [8, 1, 2]]:
            index = torch.tensor(rows, device=run.device)
            picked = nn.functional.embedding(index, run.params[0], sparse=True)
            run.opt.zero_grad()
            picked.backward(run.values(picked.shape))
            run.apply()
    pair.check()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with dup")
@cases("size", [70, 0])
def test_parameter_listed_twice_is_stepped_twice_in_order(pair, size):
    for run in pair:
        a, b = run.new_params([(size,), (5,)])
        run.warm_up([a, b, a])
    pair.check()


@cases("stride", [1, 2])
def test_parameters_that_share_memory_are_stepped_in_order(pair, stride):
    for run in pair:
        memory = run.values((3000,))
        views = [memory[:2000], memory[999::stride], memory[1500:1600], memory[:1]]
        run.warm_up([nn.Parameter(view) for view in views], lr=0.01)
    pair.check()
