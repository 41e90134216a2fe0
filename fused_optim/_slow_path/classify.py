"""Decides whether a parameter can be updated, before anything is written."""

from typing import Any

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _checks
from fused_optim._checks import Unusable
from fused_optim._gradients import spent
from fused_optim._options import Group, value_in
from fused_optim._state.counts import State
from fused_optim._state.spec import StateSpec
from fused_optim._support import kernel_only_options, why_no_kernel
from fused_optim._tensors import HALF_DTYPES

FLOAT16_MASTER = (
    "master_weights needs bfloat16: float16 is not half of a float32. Cast the model to bfloat16, "
    "or keep it in float32 and use torch.autocast"
)


def why_torch_updates(param: Any, grad: Any, state: State, spec: StateSpec) -> str | None:
    """Why torch's code must update `param`, if it must. Raises Unusable if nothing can."""
    group, reason = spec.group, None
    spec.check(state, param)
    is_plain = spec.is_plain and type(grad) is Tensor and grad.layout == torch.strided
    if not (is_plain and _fused_optim.lines_up(param, grad)):
        _checks.check_memory(param, "the parameter")
        if grad is not None:
            _check_gradient(param, spec)
        reason = why_no_kernel(param, group, grad)
    if value_in(group, "master_weights") and param.dtype in HALF_DTYPES:
        raise Unusable(FLOAT16_MASTER)

    if reason:
        check_torch_suffices(param, group, reason)
    elif param.is_cuda and not _fused_optim.cuda_targets:
        raise Unusable(
            "it is on a GPU, but fused_optim was built without CUDA. Rebuild it "
            "with `FUSED_OPTIM_CUDA=ON pip install --force-reinstall --no-deps .`"
        )
    return reason


def check_torch_suffices(param: Tensor, group: Group, reason: str) -> None:
    for name in kernel_only_options(param, group):
        raise Unusable(f"it needs torch's code ({reason}), which has no {name}={group[name]}")


def _check_gradient(param: Any, spec: StateSpec) -> None:
    optimizer, group = spec.optimizer, spec.group
    if spent.is_spent(param.grad):
        raise Unusable(spent.READ.format("this optimizer"))
    _checks.check_beside(param.grad, "the gradient", param)
    _checks.check_memory(param.grad, "the gradient", written=False)
    if param.grad.is_sparse and not param.is_sparse:
        if not optimizer._algorithm.takes_sparse:
            name = optimizer._torch_class.__name__.removesuffix("W")
            advice = ", please consider SparseAdam instead" if name == "Adam" else ""
            raise Unusable(f"{name} does not support sparse gradients{advice}")
        if group["weight_decay"] != 0:
            raise Unusable("weight_decay option is not compatible with sparse gradients")
