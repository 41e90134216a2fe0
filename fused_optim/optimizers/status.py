"""What an optimizer knows besides its groups and its state."""

import copy
import threading
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from fused_optim._distributed.wrappers import Wrapping
from fused_optim._gradients.norm import GlobalNorm
from fused_optim._gradients.skips import SkipCounter
from fused_optim._state.buffer_average import BufferAverage

RESUME_FROM_AVERAGE = "resume from the averaged weights. Save it after the block"


class EarlySteps(Protocol):
    """Takes an optimizer's steps before the loop asks for them."""

    def has_taken_step(self) -> bool: ...
    def before_zero_grad(self, set_to_none: bool) -> None: ...
    def remove(self) -> None: ...


@dataclass
class Status:
    """An object of its own, so that writes reach it through a wrapper such as Lightning's."""

    is_constructed: bool = False
    grad_norm: Tensor | None = None
    norm: GlobalNorm = field(default_factory=GlobalNorm)
    skips: SkipCounter = field(default_factory=SkipCounter)
    average_is_in: bool = False
    buffer_average: BufferAverage | None = None
    early_steps: EarlySteps | None = None
    wrapping: Wrapping = field(default_factory=Wrapping)
    # For each group, the storage options that the user gave.
    chosen_storage: list[dict[str, Any]] = field(default_factory=list)
    # Saving and loading register hooks for as long as they run.
    checkpoint_lock: Any = field(default_factory=threading.RLock)

    def __getstate__(self) -> dict[str, Any]:
        self.check_weights_are_live("An optimizer pickled", RESUME_FROM_AVERAGE)
        return self._for_a_copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Status":
        return Status(**copy.deepcopy(self._for_a_copy(), memo))

    def _for_a_copy(self) -> dict[str, Any]:
        """A copy stands alone, and follows the ordinary loop."""
        wrapping = Wrapping(began_with_parameters=self.wrapping.began_with_parameters)
        kept = vars(self) | {"early_steps": None, "average_is_in": False, "wrapping": wrapping}
        return {name: value for name, value in kept.items() if name != "checkpoint_lock"}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(vars(Status()) | saved)

    def check_weights_are_live(self, action: str, harm: str) -> None:
        if self.average_is_in:
            raise RuntimeError(f"{action} inside ema_weights() would {harm}")
