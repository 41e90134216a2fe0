"""What the constructors refuse."""

import re

import pytest
import torch

from tests.algorithms import ONE_PER_CLASS
from tests.harness import cases, only

BAD_SETTINGS = [
    *[{key: -0.1} for key in ("lr", "weight_decay", "eps", "momentum", "alpha", "lr_decay")],
    *[{"betas": betas} for betas in [(1.0, 0.9), (0.9, 1.0), (-0.1, 0.9)]],
    {"rho": 1.1},
    {"initial_accumulator_value": -1},
    {"lr": torch.ones(2)},
    {"nesterov": True, "momentum": 0},
]


@cases(
    ("algorithm", "bad"),
    [(row, bad) for row in ONE_PER_CLASS for bad in BAD_SETTINGS if all(map(row.takes, bad))],
)
def test_constructor_raises_what_torch_raises(run, algorithm, bad):
    with pytest.raises(ValueError, match=r"(?i)invalid|must|requires") as want:
        algorithm.build_torch(run.new_params(), **bad)
    with pytest.raises(ValueError, match=f"^{re.escape(str(want.value))}$"):
        run.start(**bad)


@only(ONE_PER_CLASS)
@cases(
    ("options", "error", "message"),
    [
        ({"fused": True, "foreach": True}, RuntimeError, "`fused` and `foreach`"),
        ({"fused": True, "differentiable": True}, RuntimeError, "`fused`.*`differentiable`"),
        ({"stochastic_rounding": "no"}, ValueError, "stochastic_rounding"),
        ({"learning_rate": 0.1}, TypeError, "unexpected keyword argument 'learning_rate'"),
    ],
)
def test_constructor_refuses_clashing_and_unknown_options(run, options, error, message):
    with pytest.raises(error, match=message):
        run.start(**options)
