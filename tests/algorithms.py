"""The table that drives every test. A new optimizer, or a new variant of one, is one row."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

import fused_optim
from fused_optim import reference

# These choose an implementation, not a result.
IMPLEMENTATION_FLAGS = ("foreach", "fused")


@dataclass(frozen=True)
class Algorithm:
    name: str
    class_name: str
    settings: dict = field(repr=False)
    reference: Callable = field(repr=False)

    def __str__(self):
        return self.name

    @property
    def fused_class(self):
        return getattr(fused_optim, self.class_name)

    @property
    def torch_class(self):
        return getattr(torch.optim, self.class_name)

    def takes(self, setting):
        """Whether torch has the class, with this argument."""
        is_in_torch = hasattr(torch.optim, self.class_name)
        return is_in_torch and setting in inspect.signature(self.torch_class).parameters

    @property
    def state_keys(self):
        state = {}
        self.reference(np.ones(1), np.ones(1), state, **self.settings)
        return list(state)

    @property
    def scalars(self):
        return self.fused_class._algorithm.scalars

    @property
    def buffers(self):
        return [key for key in self.state_keys if key not in ("step", *self.scalars)]

    def build(self, params, **overrides):
        return self.fused_class(params, **copy.deepcopy(self.settings) | overrides)

    def build_torch(self, params, **overrides):
        """Torch's single-tensor code, which is the truth: its faster paths have faults."""
        settings = copy.deepcopy(self.settings) | overrides
        for key in (*IMPLEMENTATION_FLAGS, "stochastic_rounding"):
            settings.pop(key, None)
        return self.torch_class(params, foreach=False, **settings)


def row(name, class_name, rule, **settings):
    # Large enough that a lost or misplaced update is far above any tolerance.
    return Algorithm(name, class_name, {"lr": 0.05, "weight_decay": 0.1} | settings, rule)


ALGORITHMS = [
    row("adam", "Adam", reference.adam),
    row("adam_uncorrected", "Adam", reference.adam, bias_correction=False),
    row("amsgrad", "Adam", reference.adam, amsgrad=True, betas=(0.9, 0.5)),
    row("adamw", "AdamW", reference.adamw),
    row("adamw_amsgrad", "AdamW", reference.adamw, amsgrad=True, betas=(0.9, 0.5)),
    row("sgd", "SGD", reference.sgd),
    row("sgd_momentum", "SGD", reference.sgd, momentum=0.9, dampening=0.3),
    row("sgd_nesterov", "SGD", reference.sgd, momentum=0.9, nesterov=True),
    row("rmsprop", "RMSprop", reference.rmsprop, alpha=0.9),
    row("rmsprop_centered", "RMSprop", reference.rmsprop, alpha=0.9, centered=True),
    row("rmsprop_momentum", "RMSprop", reference.rmsprop, alpha=0.9, momentum=0.5),
    row("rmsprop_graves", "RMSprop", reference.rmsprop, alpha=0.9, centered=True, momentum=0.5),
    row("adagrad", "Adagrad", reference.adagrad, lr_decay=0.1),
    row("adagrad_primed", "Adagrad", reference.adagrad, lr_decay=0.1, initial_accumulator_value=2),
    row("adadelta", "Adadelta", reference.adadelta, lr=1.0, eps=1e-3),
    row("adamax", "Adamax", reference.adamax),
    row("radam_decoupled", "RAdam", reference.radam, decoupled_weight_decay=True),
    row("radam", "RAdam", reference.radam, betas=(0.9, 0.9)),
    row("nadam_decoupled", "NAdam", reference.nadam, decoupled_weight_decay=True),
    row("nadam", "NAdam", reference.nadam, momentum_decay=0.5),
]
# An element's update depends on its whole tensor, so these have tests of their own.
WITH_SUMS = [
    row("lamb", "Lamb", reference.lamb, max_grad_norm=None),
    # With a round beta, 16-bit gradients cancel exactly, and the sign of what is left decides.
    row(
        "lamb_cautious",
        "Lamb",
        reference.lamb,
        max_grad_norm=None,
        caution=True,
        trust_clip=True,
        betas=(0.8765, 0.999),
    ),
]

BY_NAME = {algorithm.name: algorithm for algorithm in ALGORITHMS + WITH_SUMS}
IN_TORCH = [algorithm for algorithm in ALGORITHMS if all(map(algorithm.takes, algorithm.settings))]
# The last row of a class keeps the most state.
ONE_PER_CLASS = list({algorithm.class_name: algorithm for algorithm in IN_TORCH}.values())


def named(*names):
    return [BY_NAME[name] for name in names]


def taking(setting, among=IN_TORCH):
    return [algorithm for algorithm in among if algorithm.takes(setting)]


def with_buffers(among=IN_TORCH):
    return [algorithm for algorithm in among if algorithm.buffers]


def with_step_count(among=IN_TORCH):
    return [algorithm for algorithm in among if "step" in algorithm.state_keys]
