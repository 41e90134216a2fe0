"""Chooses the remedy for an obstacle that the native walk has met, before anything is written."""

from typing import Any

import torch
from torch import Tensor

from _fused_optim import Obstacle, Remedy
from fused_optim import _checks
from fused_optim._checks import Unusable
from fused_optim._gradients import spent
from fused_optim._options import Group, is_changed
from fused_optim._rule import RuleOptimizer
from fused_optim._state.counts import State
from fused_optim._state.spec import StateSpec
from fused_optim._tensors import NARROW_DTYPES, acts_as_plain_tensor, local


def reason_of(obstacle: Obstacle, param: Tensor, grad: Tensor | None) -> str:
    odd = param if grad is None or not acts_as_plain_tensor(local(param)) else grad
    return obstacle.reason.format(param=param, grad=grad, subclass=type(local(odd)).__name__)


def needs_torch(
    obstacle: Obstacle | None, param: Tensor, grad: Any, state: State, spec: StateSpec
) -> bool:
    """Whether torch's code must update `param`. Raises Unusable if nothing can."""
    spec.check(state, param)
    if obstacle is None or (remedy := obstacle.remedy) == Remedy.COMPLETE_STATE:
        return False
    _checks.check_memory(param, "the parameter")
    if grad is not None:
        _check_gradient(param, grad, spec)
    if remedy == Remedy.NONE:
        raise Unusable(obstacle.reason)
    if remedy == Remedy.SPARSE:
        # Torch's sparse code has none of our options, and would lose the small updates of 16 bits.
        is_plain = param.dtype not in NARROW_DTYPES and not _kernel_only_options(param, spec.group)
        return is_plain and spec.optimizer._torch_class is not None
    if remedy == Remedy.STAGE:
        return False
    if remedy == Remedy.FOREIGN and spec.optimizer._torch_class is None and not param.is_meta:
        return False
    check_torch_suffices(spec.optimizer, param, spec.group, reason_of(obstacle, param, grad))
    return True


def check_torch_suffices(
    optimizer: RuleOptimizer, param: Tensor, group: Group, reason: str
) -> None:
    if optimizer._torch_class is None:
        raise Unusable(
            f"no kernel can take it ({reason}), and torch has no {optimizer._rule_name()}"
        )
    for name in _kernel_only_options(param, group):
        raise Unusable(f"it needs torch's code ({reason}), which has no {name}={group[name]}")


def _kernel_only_options(param: Tensor, group: Group) -> list[str]:
    names = ["max_grad_norm", "ema_decay", "state_dtype", "bias_correction"]
    names += ["master_weights"] * (param.dtype in NARROW_DTYPES)
    return [name for name in names if is_changed(group, name)]


def _check_gradient(param: Tensor, grad: Tensor, spec: StateSpec) -> None:
    if spent.is_spent(grad):
        raise Unusable(spent.READ.format("this optimizer"))
    _checks.check_beside(grad, "the gradient", param)
    _checks.check_memory(grad, "the gradient", written=False)
    if grad.layout == torch.sparse_coo and not param.is_sparse:
        if not spec.optimizer._algorithm.takes_sparse:
            name = spec.optimizer._rule_name().removesuffix("W")
            advice = ", please consider SparseAdam instead" if name == "Adam" else ""
            raise Unusable(f"{name} does not support sparse gradients{advice}")
        if spec.group["weight_decay"] != 0:
            raise Unusable("weight_decay option is not compatible with sparse gradients")
