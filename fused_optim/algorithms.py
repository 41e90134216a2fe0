"""The optimizers. Each takes the arguments of torch.optim's class, and those of `Options`.

`foreach` and `fused` are accepted everywhere, and neither turns the kernels off. `fused=True`
also lets a GradScaler leave unscaling and skipping to the kernel. The equations are in
`fused_optim.reference`.
"""

from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim import _state
from fused_optim._base import FusedOptimizer
from fused_optim._layout import Layouts
from fused_optim._options import Options

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "RAdam", "RMSprop"]


class Adam(FusedOptimizer, torch.optim.Adam):
    """Adam and AMSGrad. `bias_correction=False` leaves both moments uncorrected."""

    _algorithm = algorithms["adam"]
    _torch_class: ClassVar[type[torch.optim.Adam]] = torch.optim.Adam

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
        torch.optim.Adam.__init__(
            self, params, lr, betas, eps, weight_decay, amsgrad,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip
        self._add_options(options, fused, bias_correction=bias_correction)


class AdamW(Adam, torch.optim.AdamW):
    """Adam with weight decay that shrinks the weights and stays out of the moments."""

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


class SGD(FusedOptimizer, torch.optim.SGD):
    """Stochastic gradient descent, with classical or Nesterov momentum."""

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


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """RMSprop, optionally centered and with momentum."""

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


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """Adagrad, which scales each step by the root of the sum of all squared gradients."""

    _algorithm = algorithms["adagrad"]
    _torch_class = torch.optim.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, foreach,
            maximize=maximize, differentiable=differentiable, fused=fused,
        )  # fmt: skip
        self._add_options(options, fused)
        # Torch's class has made the sums already, in each parameter's own dtype.
        layouts = Layouts(self)
        for group in self.param_groups:
            for param in group["params"]:
                if _state.buffer_dtype(param, group) != param.dtype:
                    self.state[param] |= layouts.of(param, group).stored("sum", None, param)

    def _initial_state(self) -> float:
        return float(self.defaults["initial_accumulator_value"])


class Adadelta(FusedOptimizer, torch.optim.Adadelta):
    """Adadelta, which takes its step size from the size of its recent updates."""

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


class Adamax(FusedOptimizer, torch.optim.Adamax):
    """Adam with the infinity norm in place of the second moment."""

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


class RAdam(FusedOptimizer, torch.optim.RAdam):
    """Adam that starts as momentum descent, until its second moment can be trusted."""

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
