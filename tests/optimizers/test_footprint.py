"""What a step allocates, keeps and leaves behind."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import _fused_optim
from tests.algorithms import IN_TORCH, ONE_PER_CLASS, named
from tests.harness import NARROW, SHAPES, WIDE, Run, cases, only, threads, through_disk
from tests.layouts import channels_last, off_alignment, reverse_strides, with_gaps


class Operations(TorchDispatchMode):
    """Records torch's operations. No tensor comes into being without one."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


def operations_of_a_step(run):
    with Operations() as operations:
        run.opt.step()
    return operations.seen


@cases("dtype", [*WIDE, *NARROW, torch.complex64])
def test_step_on_dense_tensors_allocates_no_tensor(run, dtype):
    layouts = [reverse_strides, off_alignment, channels_last]
    values = [layout(run.values(s, dtype)) for layout, s in zip(layouts, SHAPES, strict=True)]
    run.start([*map(nn.Parameter, values), *run.new_params([(), (0,)], dtype)])
    run.step()
    assert operations_of_a_step(run) == []


@only(named("adam"))
def test_the_copies_for_a_tensor_with_gaps_would_be_seen(run):
    run.warm_up([nn.Parameter(with_gaps(run.values((5,))))])
    assert "aten.empty_strided.default" in operations_of_a_step(run)


@only(ONE_PER_CLASS)
def test_checkpoint_of_torch_chooses_no_slow_path(run):
    run.warm_up(use_torch=True)  # saves foreach=False
    run.resume(run.params, through_disk(run.opt.state_dict()))
    assert operations_of_a_step(run) == []


@only(IN_TORCH)
@cases("dtype", WIDE + NARROW)
def test_state_has_the_keys_and_size_of_that_of_torch(algorithm, device, dtype):
    def sizes(run):
        states = [run.opt.state.get(p, {}) for p in run.params]
        return [{k: v.untyped_storage().nbytes() for k, v in state.items()} for state in states]

    ours, theirs = Run(algorithm, device), Run(algorithm, is_torch=True)
    ours.start(ours.new_params(dtype=dtype))
    theirs.start(theirs.new_params(dtype=torch.float32 if dtype == torch.float16 else dtype))
    assert sizes(ours) == sizes(theirs)
    for run in (ours, theirs):
        run.step(skip=[1])
    want = sizes(theirs)
    if dtype in NARROW:  # stochastic rounding needs a count, even in SGD
        for index in (0, 2):
            want[index].setdefault("step", 4)
    assert sizes(ours) == want


@pytest.fixture
def no_cycle_collection():
    """A reference held by a cycle would keep memory in use for an unknown time."""
    gc.disable()
    yield
    gc.enable()


@only(ONE_PER_CLASS)
@cases("layout", [torch.clone, with_gaps])
@cases("steps", [1, 3])
@pytest.mark.usefixtures("no_cycle_collection")
def test_no_tensor_is_kept_after_a_step(run, layout, steps):
    param = nn.Parameter(layout(run.values((5,))))
    param.grad = run.values((5,))
    opt = run.build([param], lr=torch.tensor(0.01))
    for _ in range(steps):
        opt.step()
    tensors = [param, param.grad, opt.param_groups[0]["lr"], *opt.state.pop(param).values()]
    references = [weakref.ref(tensor) for tensor in tensors]
    opt.param_groups.clear()
    opt.defaults.clear()
    run.settings = None
    del param, tensors
    assert [reference() is None for reference in references] == [True] * len(references)


@only(ONE_PER_CLASS)
@cases("layout", [None, with_gaps])
def test_steps_leave_reference_counts_as_they_were(run, layout):
    run.start()
    run.step(layout=layout)
    group, state = run.opt.param_groups[0], run.opt.state[run.params[0]]
    watched = [run.opt, run.opt.state, run.opt.param_groups, group, group["params"], state]
    watched += [run.params[0], run.params[0].grad, *state.values()]
    before = [sys.getrefcount(item) for item in watched]
    for _ in range(3):
        run.opt.step()
    assert [sys.getrefcount(item) for item in watched] == before


def flushes_subnormals():
    smallest = np.ones(1, np.int32).view(np.float32)
    return (smallest * np.float32(2)).view(np.int32)[0] == 0


@only(named("adam"))
@cases("flush", [False, True])
def test_step_leaves_the_floating_point_mode_as_it_was(algorithm, instruction_set, flush):
    supported = torch.set_flush_denormal(flush)
    try:
        Run(algorithm).warm_up()
        assert flushes_subnormals() == (flush and supported)
    finally:
        torch.set_flush_denormal(False)


@only(named("adam"))
def test_step_leaves_the_threads_that_it_shares_with_torch_as_they_were(algorithm):
    run = Run(algorithm)
    size = max(2 * _fused_optim.thread_grain, 2**17)  # enough for torch to use both too
    subnormals = torch.ones(size, dtype=torch.int32).view(torch.float32)
    run.start(run.new_params([(size,)]))
    run.set_grads()
    with threads(2):
        run.opt.step()
        doubled = subnormals * 2
        assert torch.get_num_threads() == 2
    assert (doubled.view(torch.int32) == 2).all()
