import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import Options
from fused_optim.optimizers.base import FusedOptimizer


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """RMSprop, optionally centered and with momentum.

        g = grad + weight_decay * w
        v = alpha * v + (1 - alpha) * g**2
        b = momentum * b + g / (sqrt(v) + eps)
        w -= lr * b

    `centered=True` subtracts from v the square of the same average of g.

    Tieleman and Hinton, lecture 6.5 of "Neural Networks for Machine Learning" (2012). The centered
    form is from Graves, "Generating Sequences With Recurrent Neural Networks" (2013).

    >>> opt = fused_optim.RMSprop(model.parameters(), lr=1e-3, centered=True)
    """

    _algorithm = algorithms["rmsprop"]
    _torch_class = torch.optim.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, alpha, eps, weight_decay, momentum, centered,
            capturable, foreach, maximize, differentiable,
        )  # fmt: skip
        self._add_options(options, fused)
