"""The NumPy reference, which the kernels are tested on, is itself tested on torch."""

import doctest
import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch

import _fused_optim
import fused_optim
from fused_optim import reference
from tests.algorithms import BY_NAME, IN_TORCH, ONE_PER_CLASS
from tests.exact import flat
from tests.harness import TOLERANCE, Run, cases, only


def assert_reference_follows_torch(algorithm):
    run = Run(algorithm, is_torch=True)
    run.start(run.new_params([(50,)], torch.float64))
    (param,) = run.params
    weights, state = flat([param]), {}
    for _ in range(10):
        run.step()
        weights = algorithm.reference(weights, flat([param.grad]), state, **algorithm.settings)
        np.testing.assert_allclose(weights, flat([param]), **TOLERANCE[torch.float64])
        assert state.keys() == run.opt.state[param].keys()
        for key, value in run.opt.state[param].items():
            np.testing.assert_allclose(state[key], value.numpy(), **TOLERANCE[torch.float64])


@only(IN_TORCH)
@cases("extra", [{}, {"maximize": True}, {"weight_decay": 0}])
def test_reference_agrees_with_torch(algorithm, extra):
    assert_reference_follows_torch(replace(algorithm, settings=algorithm.settings | extra))


@only(ONE_PER_CLASS)
def test_reference_has_the_defaults_of_torch(algorithm):
    assert_reference_follows_torch(replace(algorithm, settings={}))


def test_first_step_without_bias_correction_is_as_the_paper_computes_it():
    weights = reference.adam(np.zeros(1), np.ones(1), {}, lr=1, eps=0, bias_correction=False)
    assert weights[0] == pytest.approx(-(1 - 0.9) / (1 - 0.999) ** 0.5, rel=1e-12)


def test_example_in_the_docstring():
    result = doctest.testmod(reference)
    assert result.attempted > 0
    assert result.failed == 0


def test_table_covers_every_class_and_every_compiled_set_of_buffers():
    classes = [c for c in vars(fused_optim).values() if inspect.isclass(c)]
    ours = {c for c in classes if c.__module__.startswith("fused_optim")}
    assert ours == {algorithm.fused_class for algorithm in BY_NAME.values()}
    for name, native in _fused_optim.algorithms.items():
        rows = [row for row in BY_NAME.values() if row.fused_class._algorithm is native]
        optional = sum(switch is not None for switch in native.buffers.values())
        assert len({frozenset(row.buffers) for row in rows}) == 2**optional, name
