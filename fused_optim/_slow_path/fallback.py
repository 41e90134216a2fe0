"""Torch's own code, for the parameters that no kernel can update."""

import inspect
import warnings

import torch
from torch import Tensor

from fused_optim._options import Group, value_in
from fused_optim._rule import RuleOptimizer
from fused_optim._tensors import NARROW_DTYPES


def warn_of_rounding(param: Tensor, group: Group, reason: str) -> None:
    if param.dtype in NARROW_DTYPES and value_in(group, "stochastic_rounding"):
        warnings.warn(
            f"Some {param.dtype} parameters need torch's code ({reason}), which rounds to nearest "
            "and so loses small updates. Pass stochastic_rounding=False to accept that.",
            stacklevel=1,
        )


def step(optimizer: RuleOptimizer, params_by_group: dict[int, list[Tensor]]) -> None:
    groups = []
    for index, params in params_by_group.items():
        group = {**optimizer.param_groups[index], "params": params}
        # Torch's fused kernels take no sparse gradient.
        if any(param.grad is not None and param.grad.is_sparse for param in params):
            group["fused"] = None
        # On CUDA torch would choose its foreach code, which writes to some gradients and cannot
        # differentiate every rule. Devices without our kernels keep torch's faster choice.
        if all(param.is_cpu or (param.is_cuda and not torch.version.hip) for param in params):
            group["foreach"] = False
        groups.append(group)
    # Unwrapped, because the hooks have run already.
    bare_step = inspect.unwrap(optimizer._torch_class.step)
    differentiable = any(group.get("differentiable") for group in groups)
    with torch.set_grad_enabled(differentiable and optimizer.defaults["differentiable"]):
        bare_step(optimizer._as_torch_optimizer(groups))
