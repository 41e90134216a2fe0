"""Says which path each parameter takes."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim import Optimizer

import _fused_optim
from fused_optim import _torch_compat
from fused_optim._checks import Unusable
from fused_optim._distributed.wrappers import innermost
from fused_optim._gradients.spent import is_spent
from fused_optim._options import Group, dtype_name
from fused_optim._rule import RuleOptimizer
from fused_optim._slow_path.classify import needs_torch, reason_of
from fused_optim._state.spec import StateSpecs
from fused_optim._tensors import is_dtensor, local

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
            dtype = dtype_name(param.dtype)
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
    obstacle = optimizer._algorithm.obstacle_to(
        group, param, param if grad is None else grad, state
    )
    try:
        by_torch = needs_torch(obstacle, param, grad, state, spec)
    except Unusable as cause:
        return "refused", str(cause)
    if spec.count_device.type == "cuda":
        kernel = f"CUDA kernel ({torch.cuda.get_device_name(param.device)})"
    else:
        kernel = f"CPU kernel ({_fused_optim.instruction_set()})"
    if obstacle is not None and obstacle.remedy != _fused_optim.Remedy.COMPLETE_STATE:
        path = "torch's code" if by_torch else f"staged copy, {kernel}"
        return path, reason_of(obstacle, param, grad)
    reason = "dense local shard" if is_dtensor(param) else "dense"
    return kernel, reason if grad is not None else f"{reason}; no gradient to judge"
