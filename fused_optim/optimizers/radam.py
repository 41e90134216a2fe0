import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import Options
from fused_optim.optimizers.base import FusedOptimizer


class RAdam(FusedOptimizer, torch.optim.RAdam):
    """Adam that starts as momentum descent, until its second moment can be trusted.

        m and v as in Adam
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        scale = r * sqrt(1 - beta2**t) / (sqrt(v) + eps) if rho > 5 else 1
        w -= lr * scale * m / (1 - beta1**t)

    Liu and others, "On the Variance of the Adaptive Learning Rate and Beyond" (2020).

    >>> opt = fused_optim.RAdam(model.parameters(), weight_decay=0.01, decoupled_weight_decay=True)
    """

    _algorithm = algorithms["radam"]
    _torch_class = torch.optim.RAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, decoupled_weight_decay,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip
        self._add_options(options, fused)
