"""The paper's first-order optimizers, with torch's defaults but for Nesterov's momentum."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import fused_optim
from reproduce.description import Method

OPTIMIZERS: dict[str, Callable[..., fused_optim.Optimizer]] = {
    "Adam": fused_optim.Adam,
    "Nesterov": partial(fused_optim.SGD, momentum=0.9, nesterov=True),
    "Adagrad": fused_optim.Adagrad,
    "RMSprop": fused_optim.RMSprop,
    "Adadelta": fused_optim.Adadelta,
}


def methods(
    model: Callable[[], nn.Module], suffix: str = "", decay: bool = False, **centres: float
) -> list[Method]:
    """A method for each optimizer named, whose search starts around the step size given."""
    return [
        Method(name + suffix, model, OPTIMIZERS[name], lr, decay) for name, lr in centres.items()
    ]


def at_default_step(method: Method) -> Method:
    """Untuned, to see whether a gap in the paper is one of tuning."""
    default = method.optimizer([torch.zeros(1)]).defaults["lr"]
    return replace(method, name=f"{method.name} + default step", lr=default, tuned=False)
