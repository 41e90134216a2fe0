"""The sum of the squares of the gradients, in float64."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import _fused_optim
from fused_optim import _checks
from fused_optim._tensors import local

CPU = torch.device("cpu")


def over_meshes(params: list[Any], group: "dist.ProcessGroup | None") -> Tensor:
    """Counts each shard and each replica of a DTensor once, when added up over `group`."""
    device = params[0].device if params and params[0].is_cuda else CPU
    # Partial sums in float32 are quicker, but would clip a float64 parameter to only nine digits.
    grads, sharded, in_double = _fused_optim.sort_for_norm(params)
    total = on_this_rank(grads, device, in_double)
    if not sharded:
        return total
    for (mesh, placements), shards in _by_sharding(sharded).items():
        squares = on_this_rank(shards, device, in_double).to(mesh.device_type)
        for dimension, placement in enumerate(placements):
            if not placement.is_replicate():
                dist.all_reduce(squares, group=mesh.get_group(dimension))
        if group is not None:  # each rank that is in both now has the whole mesh's sum
            in_mesh = set(mesh.mesh.flatten().tolist())
            squares /= len(in_mesh.intersection(dist.get_process_group_ranks(group)))
        total += squares.to(device)
    return total


def over_group(own: Tensor, group: "dist.ProcessGroup", op: Any = None) -> Tensor:
    """The ranks' sum, or their `op`, on whichever device the group can reduce."""
    backends = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    total = own.to(own.device if own.device.type in backends else backends[0], copy=True)
    dist.all_reduce(total, op=op or dist.ReduceOp.SUM, group=group)
    return total.to(own.device)


def _by_sharding(params: list[Any]) -> dict[tuple[Any, Any], list[Tensor]]:
    """By parameter and not by gradient, so that a rank without one still joins each reduction."""
    found: dict[tuple[Any, Any], list[Tensor]] = {}
    for param in params:
        if param.device_mesh.get_coordinate() is None:
            continue
        placements = param.placements
        if any(placement.is_partial() for placement in placements):
            # The square of a sum is not the sum of the squares.
            whole = dist.tensor.Replicate()
            placements = tuple(whole if p.is_partial() else p for p in placements)
        shards = found.setdefault((param.device_mesh, placements), [])
        if (grad := param.grad) is not None:
            if grad.placements != placements:
                grad = grad.detach().redistribute(placements=placements)
            shards.append(local(grad))
    return found


def on_this_rank(grads: list[Tensor], device: torch.device, in_double: bool) -> Tensor:
    total, others = _by_kernel(grads, device, in_double)
    if not others:
        return total
    elsewhere: dict[torch.device, list[Tensor]] = defaultdict(list)
    unusual: list[Tensor] = []
    for grad in others:
        has_kernel = grad.device != device and (grad.is_cpu or grad.is_cuda)
        (elsewhere[grad.device] if has_kernel else unusual).append(grad)
    for other_device, grads_there in elsewhere.items():
        squares, left_over = _by_kernel(grads_there, other_device, in_double)
        total += squares.to(device)
        unusual += left_over
    for grad in unusual:
        total += _by_torch(grad).to(device).double().square()
    return total


def _by_kernel(
    grads: list[Tensor], device: torch.device, in_double: bool
) -> tuple[Tensor, list[Tensor]]:
    """The sum over the plain, dense gradients on `device`, and all other gradients."""
    on_gpu = device != CPU
    shape = _fused_optim.norm_parts if on_gpu else ()
    parts = torch.zeros(shape, dtype=torch.float64, device=device)
    others = _fused_optim.add_squares(grads, parts, in_double)
    return parts.sum() if on_gpu else parts, others


def _by_torch(grad: Tensor) -> Tensor:
    """The norm of one gradient."""
    try:
        _checks.check_memory(grad, "a gradient", written=False)
    except _checks.Unusable as cause:
        raise RuntimeError(f"Cannot measure the norm: {cause}") from None
    wide = grad.detach().to(torch.promote_types(grad.dtype, torch.float32))
    values = wide.coalesce().values() if wide.is_sparse else wide.to_dense()
    has_double = values.is_cpu or values.is_cuda
    dtype = torch.promote_types(values.dtype, torch.float64) if has_double else None
    norm: Tensor = torch.linalg.vector_norm(values, dtype=dtype)
    return norm
