"""Adds a rule's sums across the ranks that hold the shards of each tensor."""

import itertools
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def add_across_ranks(sums: Tensor, dtensors: list[Any]) -> None:
    """`sums` has a row for each of `dtensors`, where None stands for a plain tensor.

    It takes one collective for each dimension of a mesh that something is sharded along.
    """
    rows: dict[tuple[Any, int], list[Tensor]] = defaultdict(list)
    first = 0
    for sharding, run in itertools.groupby(dtensors, _sharding_of):
        last = first + len(list(run))
        for mesh_dimension in sharding:
            rows[mesh_dimension].append(sums[first:last])
        first = last
    # In the order of the dimensions, so that each adds up what the one before has gathered.
    for (mesh, dimension), parts in sorted(rows.items(), key=lambda item: item[0][1]):
        together = torch.cat(parts).to(mesh.device_type)
        dist.all_reduce(together, group=mesh.get_group(dimension))
        for part, total in zip(parts, together.split([len(part) for part in parts]), strict=True):
            part.copy_(total)


def _sharding_of(dtensor: Any) -> list[tuple[Any, int]]:
    if dtensor is None or (mesh := dtensor.device_mesh).get_coordinate() is None:
        return []
    placements = enumerate(dtensor.placements)
    return [
        (mesh, at) for at, place in placements if not place.is_replicate() and mesh.size(at) > 1
    ]
