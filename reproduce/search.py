"""Finds each method's step size, and keeps the record of how."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from reproduce.curves import Curve
from reproduce.damage import reading
from reproduce.description import Experiment, Grid, Method
from reproduce.runs import Runs
from reproduce.settings import digest, layers

STORED = Path(__file__).with_name("searches")
MOST_WIDENINGS = 12

Costs = dict[str, dict[str, float | None]]  # by method and step size; None if it diverged
Tried = dict[float, float]  # one method's costs, by point on the grid


@dataclass(frozen=True)
class Search:
    settings: str  # a digest of the experiment that was searched
    epochs: int
    examples: int
    costs: Costs

    def best(self, method: Method) -> Method:
        if not method.tuned:
            return method
        costs = self.costs[method.name]
        return replace(method, lr=float(min(costs, key=lambda lr: _or_infinity(costs[lr]))))

    def save(self, folder: Path, experiment: Experiment) -> Path:
        path = folder / _file_name(experiment)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")
        return path


def recorded(experiment: Experiment, out: Path) -> Iterator[Search]:
    """The search in `out`, then the project's, unless the experiment has changed since."""
    for path in filter(Path.exists, (folder / _file_name(experiment) for folder in (out, STORED))):
        with reading(path, "run the command again, with --search to repeat that search"):
            found = Search(**json.loads(path.read_text()))
        if found.settings == _settings(experiment):
            yield found


def search(
    experiment: Experiment,
    methods: Sequence[Method],
    runs: Runs,
    epochs: int,
    earlier: Sequence[Search] = (),
) -> Search:
    """Trials that an earlier search ran at this length are not run again."""
    assert experiment.grid
    known: dict[tuple[str, float | None], float] = {
        (name, float(lr)): _or_infinity(cost)
        for found in earlier
        if (found.epochs, found.examples) == (epochs, runs.size)
        for name, tried in found.costs.items()
        for lr, cost in tried.items()
    }

    def try_out(trials: Sequence[Method]) -> list[float]:
        new = [trial for trial in trials if (trial.name, trial.lr) not in known]
        for trial, curve in zip(new, runs.curves(new, epochs, seeds=1), strict=True):
            known[trial.name, trial.lr] = _last_tenth(curve)
        return [known[trial.name, trial.lr] for trial in trials]

    costs = {
        name: {f"{lr:g}": cost if cost < math.inf else None for lr, cost in found.items()}
        for name, found in explore(methods, experiment.grid, try_out).items()
    }
    return Search(_settings(experiment), epochs, runs.size, costs)


def explore(
    methods: Sequence[Method], grid: Grid, try_out: Callable[[Sequence[Method]], list[float]]
) -> dict[str, dict[float, float]]:
    """Tries each method's grid. While a best step size is at an end, that method and those it is
    compared with get one more trial each, so that all have had the same effort."""

    def lr_at(point: float) -> float:
        return float(f"{10 ** (point / grid.per_decade):.2g}")

    costs = defaultdict[Method, Tried](dict)
    trials: list[tuple[Method, float]] = [
        (method, round(math.log10(method.lr) * grid.per_decade) + offset - grid.points // 2)
        for method in methods
        if method.tuned and method.lr
        for offset in range(grid.points)
    ]
    for _ in range(1 + MOST_WIDENINGS):
        found = try_out([replace(method, lr=lr_at(point)) for method, point in trials])
        for (method, point), cost in zip(trials, found, strict=True):
            costs[method][point] = cost
        unsettled = {m.variant for m, tried in costs.items() if _beyond_the_end(tried) is not None}
        trials = [(m, _next_point(tried)) for m, tried in costs.items() if m.variant in unsettled]
    return {
        method.name: {lr_at(point): tried[point] for point in sorted(tried)}
        for method, tried in costs.items()
    }


def _best(tried: Tried) -> float:
    return min(sorted(tried), key=tried.__getitem__)


def _beyond_the_end(tried: Tried) -> float | None:
    return {max(tried): max(tried) + 1, min(tried): min(tried) - 1}.get(_best(tried))


def _next_point(tried: Tried) -> float:
    """Past the best if it is at an end, or else midway to its farther or cheaper neighbour."""
    if (point := _beyond_the_end(tried)) is not None:
        return point
    best = _best(tried)
    neighbours = max(p for p in tried if p < best), min(p for p in tried if p > best)
    return (best + min(neighbours, key=lambda p: (-abs(p - best), tried[p]))) / 2


def _last_tenth(curve: Curve) -> float:
    return curve.stretches(10)[1][0, -1].item()


def _or_infinity(cost: float | None) -> float:
    return math.inf if cost is None else cost


def _file_name(experiment: Experiment) -> str:
    return f"{experiment.name}-search.json"


def _settings(experiment: Experiment) -> str:
    """A trial's cost does not depend on where the grid starts, so that is left out."""
    methods = {
        method.name: [replace(method, lr=None), layers(method.model)]
        for method in [*experiment.methods, *experiment.variants]
        if method.tuned
    }
    return digest([experiment.data, experiment.prepare, experiment.grid, methods])
