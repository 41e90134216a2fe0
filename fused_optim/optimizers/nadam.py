import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import Options
from fused_optim.optimizers.base import FusedOptimizer


class NAdam(FusedOptimizer, torch.optim.NAdam):
    """Adam with Nesterov momentum, which rises from half of beta1 to all of it.

        m and v as in Adam
        mu(t) = beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))
        P *= mu(t)
        ahead = (1 - mu(t)) * g / (1 - P) + mu(t + 1) * m / (1 - P * mu(t + 1))
        w -= lr * ahead / (sqrt(v / (1 - beta2**t)) + eps)

    Dozat, "Incorporating Nesterov Momentum into Adam" (2016).

    >>> opt = fused_optim.NAdam(model.parameters(), weight_decay=0.01, decoupled_weight_decay=True)
    """

    _algorithm = algorithms["nadam"]
    _torch_class = torch.optim.NAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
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
            params, lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip
        self._add_options(options, fused)
