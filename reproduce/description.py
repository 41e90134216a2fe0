"""The terms in which an experiment is described."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.optim import Optimizer

from reproduce.claims import Claim
from reproduce.curves import Curves


@dataclass(frozen=True)
class Method:
    """One curve of a figure. All but `name` and `tuned` are the settings of its runs."""

    name: str
    model: Callable[[], nn.Module]
    optimizer: Callable[..., Optimizer]
    lr: float | None  # the centre of the grid if there is a search; SFO has none
    decay: bool = False  # the step size is lr / sqrt(epoch)
    minibatch: int = 128
    dtype: torch.dtype = torch.float32
    whole_cost: bool = False  # record the cost on all examples after an epoch, not its minibatches'
    tuned: bool = True  # a search, if there is one, replaces lr

    @property
    def variant(self) -> str:
        """As in "Adam + dropout". The methods of one variant are compared with each other."""
        return self.name.partition(" + ")[2]


@dataclass(frozen=True)
class Scale:
    epochs: int
    seeds: int = 1
    examples: int | None = None  # the first so many, or all


@dataclass(frozen=True)
class Grid:
    """The step sizes that a search starts from: powers of 10 ** (1 / per_decade)."""

    points: int
    per_decade: int


@dataclass(frozen=True)
class Experiment:
    name: str
    title: str
    data: Callable[[Path], tuple[Tensor, Tensor]]
    methods: Sequence[Method]
    quick: Scale
    paper: Scale
    draw: Callable[[Figure, Curves], None]
    claims: Sequence[Claim] = ()
    grid: Grid | None = None
    prepare: Callable[[Tensor], Tensor] | None = None  # applied to the inputs, on the device
    variants: Sequence[Method] = ()  # run beside the paper's methods, at its length only
    autocast: bool = False  # --autocast applies to it
    timed: bool = False  # the claims compare the times of `methods`

    def shortened(self, scale: Scale) -> bool:
        return scale.examples is not None or scale.epochs < self.paper.epochs
