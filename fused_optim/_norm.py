"""The global norm of the gradients, for `max_grad_norm` and `skip_nonfinite`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _checks
from fused_optim._callers import calling_modules
from fused_optim._routes import Group
from fused_optim._tensors import is_dtensor, local

CPU = torch.device("cpu")
DOUBLES = frozenset([torch.float64, torch.complex128])


def check_not_a_share(params: Iterable[Tensor]) -> None:
    """ZeRO and FSDP1 hand out plain tensors that are only one rank's share of the model."""
    if any(getattr(param, "_fsdp_flattened", False) for param in params):
        owner, advice = "FullyShardedDataParallel", "its clip_grad_norm_ method, or fully_shard"
    # ZeRO leaves no mark on the parameters or on the optimizer that it builds.
    elif "torch.distributed.optim.zero_redundancy_optimizer" in calling_modules():
        owner, advice = "ZeroRedundancyOptimizer", "torch.nn.utils.clip_grad_norm_ on the model"
    else:
        return
    raise ValueError(
        f"max_grad_norm and skip_nonfinite need all gradients, and under {owner} this optimizer "
        f"has only one rank's share. Use {advice}."
    )


def measure(
    groups: list[Group], grad_scale: Tensor | None, found_inf: Tensor | int | None
) -> tuple[Tensor, Tensor | None]:
    """The unscaled norm in float64; and with `skip_nonfinite`, 1 to skip the step or else 0."""
    params = [param for group in groups for param in group["params"]]
    norm = _squares_on_all_ranks(params).sqrt_()
    if grad_scale is not None:
        norm = norm / grad_scale.to(norm.device).reshape(())
    if not any(group.get("skip_nonfinite") for group in groups):
        return norm, None
    not_zero_to_skip = norm * 0  # NaN unless the norm is finite
    if isinstance(found_inf, Tensor):
        not_zero_to_skip += found_inf.to(norm.device).reshape(())
    return norm, not_zero_to_skip.ne_(0)


def counter(skipped: Tensor | None, device: torch.device) -> Tensor:
    if skipped is not None and skipped.device == device:
        return skipped
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("skip_nonfinite needs one step before the capture of a CUDA graph")
    with torch.inference_mode(False):
        return torch.tensor(
            0 if skipped is None else int(skipped), dtype=torch.float64, device=device
        )


def _squares_on_all_ranks(params: list[Any]) -> Tensor:
    """Counts each shard once and each replica once."""
    device = params[0].device if params and params[0].is_cuda else CPU
    sharded = [p for p in params if type(p) is not torch.nn.Parameter and is_dtensor(p)]
    plain = [p for p in params if not is_dtensor(p)] if sharded else params
    # Partial sums in float32 are quicker, but would clip a float64 parameter to only nine digits.
    in_double = not DOUBLES.isdisjoint([p.dtype for p in params])
    total = _squares([grad for p in plain if (grad := p.grad) is not None], device, in_double)

    # By parameter and not by gradient, so that a rank without one still joins each reduction.
    by_sharding: dict[tuple[Any, Any], list[Tensor]] = {}
    for param in sharded:
        shards = by_sharding.setdefault((param.device_mesh, param.placements), [])
        if (grad := param.grad) is not None:
            if grad.placements != param.placements:
                grad = grad.detach().redistribute(placements=param.placements)
            shards.append(local(grad))
    for (mesh, placements), shards in by_sharding.items():
        squares = _squares(shards, device, in_double).to(mesh.device_type)
        for dimension, placement in enumerate(placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(squares, group=mesh.get_group(dimension))
        total += squares.to(device)
    return total


def _squares(grads: list[Tensor], device: torch.device, in_double: bool) -> Tensor:
    on_gpu = device is not CPU
    parts = torch.zeros(
        _fused_optim.norm_parts if on_gpu else (), dtype=torch.float64, device=device
    )
    others = _fused_optim.add_squares(grads, parts, in_double)
    total = parts.sum() if on_gpu else parts
    for grad in others:
        try:
            _checks.check_memory(grad, "a gradient", written=False)
        except _checks.Unusable as cause:
            raise RuntimeError(f"Cannot measure the norm: {cause}") from None
        wide = grad.detach().to(torch.promote_types(grad.dtype, torch.float32))
        values = wide.coalesce().values() if wide.is_sparse else wide.to_dense()
        has_double = values.is_cpu or values.is_cuda
        dtype = torch.promote_types(values.dtype, torch.float64) if has_double else None
        total += torch.linalg.vector_norm(values, dtype=dtype).to(device).double().square()
    return total
