"""Which parameters the kernels update, and which are left to torch's own code."""

import torch
from torch import Tensor

from fused_optim._options import Group, is_changed
from fused_optim._tensors import NARROW_DTYPES, WIDE_DTYPES, acts_as_plain_tensor, local


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


def why_no_kernel(param: Tensor, group: Group, grad: Tensor | None = None) -> str | None:
    """The reason why torch's code has to update `param`, or None if a kernel can."""
    if group.get("differentiable"):
        return "differentiable=True"
    for tensor in (param,) if grad is None else (param, grad):
        if not acts_as_plain_tensor(local(tensor)):
            return f"tensor subclass {type(local(tensor)).__name__}"
    if not has_kernels(param.device):
        return f"device {param.device.type}"
    if param.layout != torch.strided:
        return f"layout {param.layout}"
    if param.dtype not in WIDE_DTYPES + NARROW_DTYPES:
        return f"dtype {param.dtype}"
    # Torch's sparse code has none of our options, and would lose the small updates of 16 bits.
    if grad is not None and grad.layout != torch.strided and param.dtype in WIDE_DTYPES:
        return None if kernel_only_options(param, group) else "sparse gradient"
    return None


def kernel_only_options(param: Tensor, group: Group) -> list[str]:
    """The options in force for `param` that only a kernel can honour."""
    names = ["max_grad_norm", "ema_decay", "state_dtype", "bias_correction"]
    names += ["master_weights"] * (param.dtype in NARROW_DTYPES)
    return [name for name in names if is_changed(group, name)]
