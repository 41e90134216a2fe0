"""Finds out whether the ranks of a `norm_group` hold the same gradients, which it would add up."""

import math

MOST_STEPS = 25  # a step says nothing if its norms are zero or not finite


class ReplicaWatch:
    """Every rank feeds it the same numbers, so all come to the same verdict on the same step."""

    def __init__(self) -> None:
        self._steps = 0
        self._shared: set[float] = set()

    @property
    def is_done(self) -> bool:
        return self._steps >= MOST_STEPS

    def sees_replicas(self, least: float, most: float) -> bool:
        """Takes the extremes of the ranks' own sums of squares."""
        if 0 < least == most < math.inf:
            self._shared.add(most)
        # One tie can come from a test's constant gradients. Two different ones cannot.
        if len(self._shared) > 1:
            return True
        self._steps = MOST_STEPS if least < most < math.inf else self._steps + 1
        return False
