"""Tensors are packed into launches. These run on a GPU, and on the host emulation of one."""

import ctypes

import pytest
import torch

import _fused_optim
from tests.algorithms import BY_NAME
from tests.exact import check_step
from tests.harness import Pair, Run, bits, cases

EMULATED = _fused_optim.instruction_set() == "cuda-on-host"


@pytest.fixture(params=["cpu"] if EMULATED else [pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


def launches(step):
    if EMULATED:
        so_far = ctypes.CDLL(_fused_optim.__file__).launches_so_far
        before = so_far()
        step()
        return so_far() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum("fused::cuda::" in event.name for event in profile.events())


@cases(("tensors", "tables"), [(1, 1), (48, 1), (49, 1), (496, 1), (497, 2), (993, 3)])
def test_496_tensors_share_one_update_launch(device, tensors, tables):
    run = Run(BY_NAME["amsgrad"], device)
    run.start(run.new_params([(1 + n % 9,) for n in range(tensors)]))
    run.step()
    counted = []
    check_step(run, step=lambda: counted.append(launches(run.opt.step)))
    assert counted == [2 * tables]  # and one for their step counts


@cases(("distinct_rates", "updates"), [(1, 1), (5, 1), (6, 4), (20, 4)])
def test_groups_share_a_launch_and_keep_their_settings(device, distinct_rates, updates):
    pair = Pair(BY_NAME["adamw"], device)
    for run in pair:
        params = enumerate(run.new_params([(5,)] * 20))
        run.warm_up([{"params": [p], "lr": 0.01 * (1 + n % distinct_rates)} for n, p in params])
    pair.check()
    assert launches(pair.ours.opt.step) == 1 + updates


def test_interleaved_dtypes_take_one_launch_each(device):
    pair = Pair(BY_NAME["adam"], device)
    for run in pair:
        dtypes = [torch.float32, torch.float64] * 30
        run.warm_up([p for dtype in dtypes for p in run.new_params([(3,)], dtype)])
    pair.check()
    assert launches(pair.ours.opt.step) == 1 + 2


def test_empty_tensors_are_counted_but_never_launched(device):
    run = Run(BY_NAME["adam"], device)
    run.warm_up(run.new_params([(0,), (3, 0)]))
    assert launches(run.opt.step) == 1
    assert [float(run.opt.state[p]["step"]) for p in run.params] == [4, 4]


def test_10000_tensors(device):
    run = Run(BY_NAME["adam"], device)
    run.start(run.new_params([(n % 4,) for n in range(10_000)]))
    run.set_grads()
    check_step(run)


@cases("rounds", [2, 4])
def test_large_steps_take_longer_blocks(device, rounds):
    """From 2^24 elements in a launch, a block takes more than one round of 2,048."""
    sizes = [2048 * rounds + 1, rounds << 23, 5]
    params = [torch.ones(size, dtype=torch.bfloat16, device=device) for size in sizes]
    for param in params:
        param.grad = (torch.arange(len(param), dtype=torch.int32, device=device) % 61).bfloat16()
    BY_NAME["sgd"].build(params, lr=1.0, weight_decay=0).step()
    assert all(torch.equal(param, 1 - param.grad) for param in params)


def test_long_blocks_of_codes_give_the_bits_of_short_ones(device):
    """With 8-bit state, a launch of more than 2^25 elements has blocks of more than four rounds."""
    results = []
    for others in ([], [torch.zeros(5 << 23, dtype=torch.bfloat16, device=device)]):
        run = Run(BY_NAME["sgd_momentum"], device)
        params = run.new_params([(2 * 5 * 2048 + 77,)], torch.bfloat16)
        run.start(params, state_dtype=torch.int8)
        run.set_grads()
        for other in others:
            other.grad = other.clone()
            run.opt.add_param_group({"params": [other]})
        run.opt.step()
        results.append([bits(tensor) for tensor in [*params, *run.opt.state[params[0]].values()]])
    assert results[0] == results[1]
