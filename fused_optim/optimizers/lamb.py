from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from _fused_optim import algorithms
from fused_optim._options import OptionsButClipping, check_not_negative
from fused_optim._state import counts
from fused_optim._tensors import is_capturing
from fused_optim.optimizers.base import FusedOptimizer, Skip


class Lamb(FusedOptimizer):
    """Adam's step, scaled for each tensor to the norm of its weights. It replaces timm's class.

        m and v as in Adam, with g clipped to the global norm max_grad_norm
        u = (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w
        w -= lr * norm(w) / norm(u) * u

    The ratio of norms is 1 if either is 0, or without both `weight_decay` and `always_adapt`.
    `trust_clip` limits it to 1. `caution` drops the elements of Adam's step that go against their
    gradient, and scales up the rest. `decoupled_decay` shrinks the weights first, in place of the
    term in u. Each group counts t in its key "step".

    You and others, "Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes"
    (2020).

    >>> opt = fused_optim.Lamb(model.parameters(), lr=5e-3)
    """

    _algorithm = algorithms["lamb"]

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        *,
        fused: bool | None = None,
        **options: Unpack[OptionsButClipping],
    ) -> None:
        check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        if corrected_weight_decay and lr == 0:
            raise ValueError("corrected_weight_decay needs the peak learning rate as lr, not 0")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
            "trust_clip": trust_clip,
            "always_adapt": always_adapt,
            "caution": caution,
            "decoupled_decay": decoupled_decay,
            "corrected_weight_decay": corrected_weight_decay,
            "max_lr_snapshot": float(lr),
            "foreach": foreach,
        }
        super().__init__(params, defaults)
        self._algorithm.check(defaults)
        self._add_options(options, fused)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # From the start: torch.distributed.checkpoint loads only the keys that it finds.
        with torch.inference_mode(False):
            param_group.setdefault("step", counts.as_tensor(0, counts.CPU, param_group))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # an older timm's checkpoint lacks it
            group.setdefault("max_lr_snapshot", self.defaults["max_lr_snapshot"])

    def _update(self, only: list[tuple[int, int]] | None = None, is_last: bool = True) -> Skip:
        is_late = only is None and not is_last  # a part of the step that has been counted already
        for group in self.param_groups if is_late else ():
            group["step"] -= 1
        skip = super()._update(only, is_last)
        for group in self.param_groups if is_last or is_late else ():
            first = group["params"][:1]
            device = first[0].device if first and first[0].is_cuda else counts.CPU
            if not counts.is_ready(count := group.get("step", 0), device):
                if is_capturing(device):
                    raise RuntimeError("Lamb needs one step before the capture of a CUDA graph")
                with torch.inference_mode(False):
                    count = group["step"] = counts.as_tensor(count, device, group).to(device)
            count += (skip.to(device).reshape(()) == 0) if isinstance(skip, Tensor) else not skip
        return skip
