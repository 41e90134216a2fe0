import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import Options
from fused_optim.optimizers.base import FusedOptimizer


class SGD(FusedOptimizer, torch.optim.SGD):
    """Stochastic gradient descent, with classical or Nesterov momentum.

        g = grad + weight_decay * w
        b = momentum * b + (1 - dampening) * g    # and b = g on the first step
        w -= lr * (g + momentum * b if nesterov else b)

    Sutskever, Martens, Dahl and Hinton, "On the Importance of Initialization and Momentum in Deep
    Learning" (2013).

    >>> opt = fused_optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    """

    _algorithm = algorithms["sgd"]
    _torch_class = torch.optim.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, momentum, dampening, weight_decay, nesterov,
            maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused,
        )  # fmt: skip
        self._add_options(options, fused)
