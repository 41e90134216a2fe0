import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import Options
from fused_optim._state.spec import StateSpecs
from fused_optim.optimizers.base import FusedOptimizer


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """Adagrad, which scales each step by the root of the sum of all squared gradients.

        g = grad + weight_decay * w
        s += g**2
        w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization" (2011).

    >>> opt = fused_optim.Adagrad(model.parameters(), lr=0.01)
    """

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
        # Torch's class has made the sums already, in each parameter's own dtype and nothing else.
        specs = StateSpecs(self)
        for group in self.param_groups:
            for param in group["params"]:
                spec = specs.of(param, group)
                if spec.entries["sum"].dtype != param.dtype:
                    self.state[param]["sum"] = spec.stored("sum", None, param)
                if spec.has_kernel and len(spec.arrays) > 1 and param.requires_grad:
                    spec.allocate(param)
