"""Says which path each parameter takes."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import _fused_optim
from fused_optim import _torch_compat
from fused_optim._checks import Unusable
from fused_optim._distributed.wrappers import innermost
from fused_optim._gradients.spent import is_spent
from fused_optim._options import Group
from fused_optim._rule import RuleOptimizer
from fused_optim._slow_path.classify import why_torch_updates
from fused_optim._state.quantized import is_quantized
from fused_optim._state.spec import StateSpecs
from fused_optim._tensors import is_dtensor, local, widened

HEADER = ("Group", "Tensors", "Elements", "Dtype", "State bytes", "Path", "Why")


def explain(optimizer: Optimizer) -> None:
    """Print the path that each group's parameters take, why, and the bytes of their state.

    Call it between `backward()` and `zero_grad()`, since a gradient can change the path.
    """
    optimizer = innermost(optimizer)
    totals: dict[tuple[int, str, str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            held = [local(value) for value in state.values() if isinstance(value, Tensor)]
            dtype = str(param.dtype).removeprefix("torch.")
            total = totals[(index, dtype, *_path(optimizer, param, group))]
            total[0] += 1
            total[1] += local(param).numel()
            total[2] += sum(map(_bytes, held))

    rows = [HEADER] + [
        (str(index), f"{tensors:,}", f"{elements:,}", dtype, f"{state_bytes:,}", path, why)
        for (index, dtype, path, why), (tensors, elements, state_bytes) in totals.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _bytes(tensor: Tensor) -> int:
    parts = _torch_compat.sparse_parts(tensor) if tensor.is_sparse else [tensor]
    return sum(part.nbytes for part in parts)


def _path(optimizer: Optimizer, param: Tensor, group: Group) -> tuple[str, str]:
    if not isinstance(optimizer, RuleOptimizer):
        return "torch's code", f"{type(optimizer).__name__} is not a fused_optim class"
    spec, state = StateSpecs(optimizer).of(param, group), optimizer.state.get(param, {})
    grad = None if is_spent(param.grad) else param.grad
    try:
        reason = why_torch_updates(param, grad, state, spec)
    except Unusable as cause:
        return "refused", str(cause)
    if reason:
        return "torch's code", reason
    if param.is_cuda:
        kernel = f"CUDA kernel ({torch.cuda.get_device_name(param.device)})"
    else:
        kernel = f"CPU kernel ({_fused_optim.instruction_set()})"
    held = [state[name] for name in spec.arrays if state.get(name) is not None]
    if reason := _why_staged(param, grad, [local(t) for t in held if not is_quantized(t)]):
        return f"staged copy, {kernel}", reason
    reason = "dense local shard" if is_dtensor(param) else "dense"
    return kernel, reason if grad is not None else f"{reason}; no gradient to judge"


def _why_staged(param: Any, grad: Any, arrays: list[Tensor]) -> str | None:
    weights = local(param)
    if not _fused_optim.lines_up(weights, weights):
        return "the parameter is not dense"
    if not all(_fused_optim.lines_up(weights, array) for array in arrays):
        return "the state has another layout"
    if grad is None:
        return None
    if grad.layout != torch.strided:
        return "sparse gradient"
    if is_dtensor(grad) and grad.placements != param.placements:
        return f"the gradient is placed as {grad.placements}"
    if grad.dtype not in (param.dtype, widened(param.dtype)):
        return f"the gradient is {grad.dtype}"
    if not _fused_optim.lines_up(weights, local(grad)):
        return "the gradient has another layout"
    return None
