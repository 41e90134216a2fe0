"""Finds out whether the ranks hold the same gradients, without a collective.

Plain tensors look the same under DDP as on the stages of a pipeline, and a collective would hang
a program in which only some ranks clip. So the ranks leave their first norms in the process
group's store, and compare them a step later.
"""

import json
import math
import time
from typing import Any

import torch.distributed as dist

from fused_optim import _torch_compat

STEPS_COMPARED = 3
MOST_ROUNDS = 25  # a round says nothing if all its norms are zero or not finite
MOST_PEERS = 8  # which keeps the traffic linear in the number of ranks
PATIENCE_SECONDS = 2.0
TOLERANCE = 1e-6

Norms = list[float]


class NormComparison:
    """For one optimizer. It is done once the ranks agree, or have nothing to compare."""

    def __init__(self) -> None:
        self.is_done = False
        self._rounds = 0
        self._norms: Norms = []

    def differs_after(self, norm: float) -> bool:
        """Takes a step's norm. Every rank learns of a difference on the same step."""
        if len(self._norms) == STEPS_COMPARED:
            if _another_rank_differs(self._norms):
                return True
            self._rounds += 1
            is_telling = any(0 < norm < math.inf for norm in self._norms)
            self.is_done, self._norms = is_telling or self._rounds == MOST_ROUNDS, []
            return False
        self._norms.append(norm if math.isfinite(norm) else math.inf)
        if len(self._norms) == STEPS_COMPARED:
            _torch_compat.default_store().append(
                _key(dist.get_rank()), json.dumps(self._norms) + "\n"
            )
        return False


def _key(rank: int) -> str:
    return f"fused_optim/norms/{rank}"


def _posted_by(store: Any, rank: int) -> list[Norms]:
    lines = store.get(_key(rank)).splitlines() if store.check([_key(rank)]) else []
    return [json.loads(line) for line in lines]


def _is_among(norms: Norms, posted: list[Norms]) -> bool:
    return any(
        all(math.isclose(a, b, rel_tol=TOLERANCE) for a, b in zip(norms, other, strict=True))
        for other in posted
    )


def _another_rank_differs(norms: Norms) -> bool:
    store, rank, size = _torch_compat.default_store(), dist.get_rank(), dist.get_world_size()
    peers = {(size - 1) * i // (MOST_PEERS - 1) for i in range(MOST_PEERS)} - {rank}
    # Ranks that share a model have posted by now, since they have met in a backward pass.
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        posted = {peer: _posted_by(store, peer) for peer in peers}
        peers = {peer for peer in peers if not _is_among(norms, posted[peer])}
        if not peers or time.monotonic() > deadline:
            break
        time.sleep(0.02)
    # An optimizer that only this rank has is no disagreement: the peer's all have their match here.
    ours = _posted_by(store, rank)
    return any(not _is_among(theirs, ours) for peer in peers for theirs in posted[peer])
