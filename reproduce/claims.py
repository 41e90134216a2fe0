"""The paper's claims, and the rules that decide them from the curves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from reproduce.curves import Curves

# The paper calls costs level that are up to 7% apart.
LEVEL = 1.1


@dataclass(frozen=True)
class Finding:
    holds: bool
    evidence: str


Rule = Callable[[Curves, int], Finding]


@dataclass(frozen=True)
class Claim:
    statement: str
    paper: str
    epoch: int
    rule: Rule
    cause: str = "Not known"  # of its failure, as far as an experiment has shown it

    def judge(self, curves: Curves, whole_data: bool) -> tuple[str, str]:
        """The evidence and the verdict."""
        if not whole_data or min(curve.epochs for curve in curves.values()) < self.epoch:
            return "", "not run"
        finding = self.rule(curves, self.epoch)
        return finding.evidence, "holds" if finding.holds else "fails"


def _of_costs(names: Sequence[str], holds: Callable[[list[float]], bool]) -> Rule:
    def rule(curves: Curves, epoch: int) -> Finding:
        costs = [curves[name].at(epoch) for name in names]
        return Finding(holds(costs), ", ".join(f"{cost:.3g}" for cost in costs))

    return rule


def level(*names: str) -> Rule:
    return _of_costs(names, lambda costs: max(costs) <= LEVEL * min(costs) < math.inf)


def lowest(name: str, *others: str) -> Rule:
    return ahead([name], others, by=1)


def ahead(leaders: Sequence[str], others: Sequence[str], by: float = LEVEL) -> Rule:
    """Each of the others' costs is more than `by` times each leader's."""
    count = len(leaders)
    return _of_costs([*leaders, *others], lambda c: by * max(c[:count]) < min(c[count:]))


def under(name: str, limit: float) -> Rule:
    return _of_costs([name], lambda costs: costs[0] < limit)
