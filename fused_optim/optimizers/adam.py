from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import Options
from fused_optim.optimizers.base import FusedOptimizer


class Adam(FusedOptimizer, torch.optim.Adam):
    """Adam and AMSGrad.

        g = grad + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w -= lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    `amsgrad=True` divides by the largest v so far. `bias_correction=False` leaves out both
    divisions by 1 - beta**t.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015). AMSGrad is from Reddi, Kale
    and Kumar, "On the Convergence of Adam and Beyond" (2018).

    >>> opt = fused_optim.Adam(model.parameters(), lr=1e-3, max_grad_norm=1.0)
    """

    _algorithm = algorithms["adam"]
    _torch_class: ClassVar[Any] = torch.optim.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        **options: Unpack[Options],
    ) -> None:
        # Not super(), which for AdamW is torch's AdamW. A script may have rebound torch.optim.Adam.
        Adam._torch_class.__init__(
            self, params, lr, betas, eps, weight_decay, amsgrad,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip
        self._add_options(options, fused, bias_correction=bias_correction)


class AdamW(Adam, torch.optim.AdamW):
    """Adam with weight decay that shrinks the weights and stays out of the moments.

        w *= 1 - lr * weight_decay
        and then Adam's step, with g = grad

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).

    >>> opt = fused_optim.AdamW(model.parameters(), lr=3e-4, state_dtype="int8")
    """

    _torch_class = torch.optim.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        bias_correction: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused,
            decoupled_weight_decay=True, bias_correction=bias_correction, **options,
        )  # fmt: skip
