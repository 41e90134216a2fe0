import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import Options
from fused_optim.optimizers.base import FusedOptimizer


class Adamax(FusedOptimizer, torch.optim.Adamax):
    """Adam with the infinity norm in place of the second moment.

        g = grad + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        w -= lr / (1 - beta1**t) * m / u

    Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015), Section 7.1.

    >>> opt = fused_optim.Adamax(model.parameters(), lr=2e-3)
    """

    _algorithm = algorithms["adamax"]
    _torch_class = torch.optim.Adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, foreach,
            maximize=maximize, differentiable=differentiable, capturable=capturable,
        )  # fmt: skip
        self._add_options(options, fused)
