"""Trains what is not yet trained. Each run is a file, named after its settings."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.nn.functional import pad
from tqdm import tqdm

import fused_optim
from reproduce import hardware
from reproduce.curves import Curve, coarsen
from reproduce.damage import reading
from reproduce.description import Method
from reproduce.keeping import Kept
from reproduce.settings import digest, layers
from reproduce.training import Training

SECONDS_BETWEEN_SAVES = 20

State = dict[str, Any]


def say(text: str) -> None:
    """A line of progress. Unlike the bar, it reaches a pipe too."""
    tqdm.write(text, file=sys.stderr)


class Runs:
    """The runs on one set of examples. Processes that use one folder share the work."""

    def __init__(
        self,
        folder: Path,
        examples: tuple[Tensor, Tensor],
        prepare: Callable[[Tensor], Tensor] | None,
        device: torch.device,
        autocast: bool = False,
        kept: Kept | None = None,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.examples, self.prepare, self.device = folder, examples, prepare, device
        self.autocast, self.kept = autocast, kept
        self.size = len(examples[0])
        self.examples_digest = digest([examples, prepare])

    @cached_property
    def prepared(self) -> tuple[Tensor, Tensor]:
        inputs, labels = (tensor.to(self.device) for tensor in self.examples)
        return self.prepare(inputs) if self.prepare else inputs, labels

    def curves(
        self, methods: Sequence[Method], epochs: int, seeds: int, timed: bool = False
    ) -> list[Curve]:
        """Kept runs have no times, so `timed` ones are trained here."""
        kept = None if timed else self.kept
        states, left = {}, {}
        for run in [(method, seed) for seed in range(seeds) for method in methods]:
            missing = _epochs_left(self._load(*run), epochs)
            if missing and kept and (state := kept.load(self.examples_digest, *run, epochs)):
                states[run] = state
            else:
                left[run] = missing
        total = self.size * sum(left.values())
        with tqdm(total=total, unit=" examples", unit_scale=True, leave=False, disable=None) as bar:
            # First the runs that no other process has, then wait for the rest.
            for timeout in (0, -1):
                for run in [run for run in left if run not in states]:
                    lock = FileLock(self._path(*run).with_suffix(".lock"), timeout)
                    with suppress(Timeout), lock:
                        end = bar.n + self.size * left[run]
                        self._train(*run, epochs, bar.update)
                        bar.update(end - bar.n)
                        states[run] = self._load(*run)
                        if kept:
                            kept.save(self.examples_digest, *run, epochs, states[run])
        return [
            _curve(method, [states[method, seed] for seed in range(seeds)], epochs)
            for method in methods
        ]

    def _path(self, method: Method, seed: int) -> Path:
        software = [self.device.type, self.autocast, torch.__version__, fused_optim.__version__]
        settings = [self.examples_digest, software, method, layers(method.model), seed]
        return self.folder / f"{digest(settings)}.pt"

    def _load(self, method: Method, seed: int) -> State:
        path = self._path(method, seed)
        if not path.exists():
            return {}
        with reading(path, "the same command trains that run again"):
            state: State = torch.load(path, "cpu", weights_only=True, mmap=True)
        return state

    def _train(
        self, method: Method, seed: int, epochs: int, progress: Callable[[int], Any]
    ) -> None:
        state = self._load(method, seed)
        if not _epochs_left(state, epochs):
            return
        title = method.name + f", lr {method.lr}" * bool(method.lr) + f", seed {seed}"
        say(f"{title}: training")
        training = Training(method, seed, *self.prepared, self.autocast)
        if state:
            training.load_state_dict(state)
        used = sorted({*state.get("hardware", []), hardware.describe(self.device, self.autocast)})
        path, saved_at, finished = self._path(method, seed), time.monotonic(), False
        while not finished:
            training.epoch(progress)
            done, costs = len(training.costs), training.costs[-1]
            finished = done == epochs or not costs.isfinite().all()
            if finished or time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES:
                torch.save({**training.state_dict(), "hardware": used}, path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
                saved_at = time.monotonic()
                say(f"{title}: epoch {done} of {epochs}, cost {costs.mean():.4g}")


def _curve(method: Method, states: list[State], epochs: int) -> Curve:
    points = min(state["costs"].shape[1] for state in states)  # a kept run has fewer
    costs, seconds = [], []
    for state in states:
        missing = epochs - len(state["costs"])  # if negative, pad cuts
        coarse = coarsen(state["costs"].double(), points)
        costs.append(pad(coarse, (0, 0, 0, missing), value=math.inf))
        seconds.append(pad(torch.tensor(state["seconds"]), (0, missing), value=math.nan))
    all_costs = torch.stack(costs)
    all_costs[~all_costs.isfinite()] = math.inf
    used = frozenset(name for state in states for name in state["hardware"])
    return Curve(method.lr, all_costs, torch.stack(seconds), used)


def _epochs_left(state: State, epochs: int) -> int:
    if not state:
        return epochs
    return max(epochs - len(state["costs"]), 0) if state["costs"][-1].isfinite().all() else 0
