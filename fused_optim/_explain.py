"""Says which path each parameter takes."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import _fused_optim
from fused_optim._base import FusedOptimizer
from fused_optim._checks import Unusable
from fused_optim._layout import Layouts
from fused_optim._routes import Group
from fused_optim._tensors import is_dtensor, local, widened
from fused_optim._vetting import vet

HEADER = ("Group", "Tensors", "Elements", "Dtype", "State bytes", "Path", "Why")


def explain(optimizer: Optimizer) -> None:
    """Print the path that each group's parameters take, why, and the bytes of their state.

    Call it between `backward()` and `zero_grad()`, since a gradient can change the path.
    """
    optimizer = _innermost(optimizer)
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


def _innermost(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap an optimizer as `optimizer`, and ZeRO as `optim`."""
    for name in ("optimizer", "optim"):
        if isinstance(inner := getattr(optimizer, name, None), Optimizer):
            return _innermost(inner)
    return optimizer


def _bytes(tensor: Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes if tensor.is_sparse else tensor.nbytes


def _path(optimizer: Optimizer, param: Tensor, group: Group) -> tuple[str, str]:
    if not isinstance(optimizer, FusedOptimizer):
        return "torch's code", f"{type(optimizer).__name__} is not a fused_optim class"
    layout, state = Layouts(optimizer).of(param, group), optimizer.state.get(param, {})
    try:
        reason = vet(param, state, layout)
    except Unusable as cause:
        return "refused", str(cause)
    if reason:
        return "torch's code", reason
    if param.is_cuda:
        kernel = f"CUDA kernel ({torch.cuda.get_device_name(param.device)})"
    else:
        kernel = f"CPU kernel ({_fused_optim.instruction_set()})"
    arrays = [local(state[name]) for name in layout.arrays if state.get(name) is not None]
    if reason := _why_staged(param, arrays):
        return f"staged copy, {kernel}", reason
    reason = "dense local shard" if is_dtensor(param) else "dense"
    return kernel, reason if param.grad is not None else f"{reason}; no gradient to judge"


def _why_staged(param: Any, arrays: list[Tensor]) -> str | None:
    weights, grad = local(param), param.grad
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
