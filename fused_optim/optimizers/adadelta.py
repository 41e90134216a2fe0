import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import Options
from fused_optim.optimizers.base import FusedOptimizer


class Adadelta(FusedOptimizer, torch.optim.Adadelta):
    """Adadelta, which takes its step size from the size of its recent updates.

        g = grad + weight_decay * w
        v = rho * v + (1 - rho) * g**2
        d = sqrt(u + eps) / sqrt(v + eps) * g
        u = rho * u + (1 - rho) * d**2
        w -= lr * d

    Zeiler, "ADADELTA: An Adaptive Learning Rate Method" (2012).

    >>> opt = fused_optim.Adadelta(model.parameters())
    """

    _algorithm = algorithms["adadelta"]
    _torch_class = torch.optim.Adadelta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, rho, eps, weight_decay, foreach,
            capturable=capturable, maximize=maximize, differentiable=differentiable,
        )  # fmt: skip
        self._add_options(options, fused)
