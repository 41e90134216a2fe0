"""What training produces."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Curve:
    """One method's runs. From the epoch in which a run diverges, its costs are infinite."""

    lr: float | None
    costs: Tensor  # [seed, epoch, minibatch or part of the epoch]
    seconds: Tensor  # [seed, epoch]; NaN after a divergence, and for a kept run
    hardware: frozenset[str]

    @property
    def epochs(self) -> int:
        return self.costs.shape[1]

    @property
    def step_size(self) -> str:
        return "" if self.lr is None else f"{self.lr:g}"

    def by_epoch(self) -> Tensor:
        """[seed, epoch]"""
        return self.costs.mean(dim=2)

    def at(self, epoch: int) -> float:
        """The mean over seeds of the cost during an epoch, counted from 1."""
        return self.by_epoch()[:, epoch - 1].mean().item()

    def stretches(self, count: int, epochs: int | None = None) -> tuple[Tensor, Tensor]:
        """Cuts the first `epochs` into stretches: the epoch at each end, and [seed, stretch]."""
        costs = self.costs[:, :epochs].flatten(1)
        parts = costs.tensor_split(min(count, costs.shape[1]), dim=1)
        ends = torch.tensor([part.shape[1] for part in parts]).cumsum(0) / self.costs.shape[2]
        return ends, torch.stack([part.mean(dim=1) for part in parts], dim=1)

    @property
    def diverged(self) -> bool:
        return math.isinf(self.at(self.epochs))


Curves = dict[str, Curve]


def coarsen(costs: Tensor, parts: int) -> Tensor:
    """[epoch, minibatch] as at most `parts` equal parts of each epoch, with the same mean."""
    if costs.shape[1] <= parts:
        return costs
    return costs.repeat_interleave(parts, dim=1).view(len(costs), parts, -1).mean(dim=2)
