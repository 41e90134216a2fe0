"""zero_grad() has code of its own, and must do what torch's does."""

import torch

from tests.algorithms import ONE_PER_CLASS, named
from tests.harness import NARROW, WIDE, cases, only
from tests.layouts import assert_filler_intact, off_alignment, reverse_strides, with_gaps


@only(ONE_PER_CLASS)
def test_zero_grad_zeroes_or_drops_the_gradients_of_every_group(run):
    run.start([{"params": [p]} for p in run.new_params()])
    run.set_grads(skip=[1])
    first, _, last = (p.grad for p in run.params)
    run.opt.zero_grad(set_to_none=False)
    assert [id(p.grad) for p in run.params] == [id(first), id(None), id(last)]
    assert not first.any()
    assert not last.any()
    run.opt.zero_grad()
    assert all(p.grad is None for p in run.params)


@only(named("adam"))
@cases("dtype", [*WIDE, *NARROW, torch.complex64])
@cases("layout", [torch.clone, reverse_strides, off_alignment, with_gaps])
def test_zeroing_stays_in_bounds_and_tells_autograd(run, layout, dtype):
    run.start(run.new_params([(), (0,), (3, 5), (70_001,)], dtype))
    run.set_grads(layout)
    versions = [p.grad._version for p in run.params]
    run.opt.zero_grad(set_to_none=False)
    for p, version in zip(run.params, versions, strict=True):
        assert not p.grad.any()
        assert p.grad._version > version
        assert_filler_intact(p.grad)


@only(named("sgd"))
def test_zeroing_takes_sparse_gradients_and_detaches_those_with_a_graph(run):
    run.start()
    sparse, with_graph, leaf = run.params
    sparse.grad = run.values(sparse.shape).to_sparse()
    with_graph.grad = with_graph * 2
    leaf.grad = run.values(leaf.shape).requires_grad_()
    run.opt.zero_grad(set_to_none=False)
    assert sparse.grad.is_sparse
    for p in run.params:
        assert not p.grad.to_dense().any()
        assert not p.grad.requires_grad
