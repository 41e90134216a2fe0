from collections.abc import Mapping
from typing import Any

from torch import Tensor

class WorkList:
    def __len__(self) -> int: ...
    def pending(self) -> list[tuple[int, int, int]]:
        """Each one's slot, the index of its group, and that of its parameter in the group."""
    def fill(
        self, slot: int, param: Tensor, grad: Tensor, state: dict[str, Any], fresh: bool, /
    ) -> bool: ...
    def run(self, begin: int, end: int, /) -> None: ...
    def release(self, slot: int, /) -> None: ...

class Algorithm:
    @property
    def counts(self) -> bool: ...
    @property
    def takes_sparse(self) -> bool: ...
    @property
    def buffers(self) -> dict[str, str | None]:
        """Each buffer's name, with the setting that switches it on if it is optional."""
    def check(self, group: dict[str, Any], /) -> None: ...
    def required_settings(self) -> list[str]: ...
    def codable_in(self, group: dict[str, Any], /) -> dict[str, bool]:
        """The buffers that 8 bits suit, each with whether it has a sign."""
    def step(
        self,
        groups: list[dict[str, Any]],
        state: Mapping[Tensor, Any],
        grad_scale: Tensor | None,
        found_inf: Tensor | int | None,
        grad_norm: Tensor | None,
        only: list[tuple[int, int]] | None,
        /,
    ) -> WorkList | None: ...

algorithms: dict[str, Algorithm]
block: int
compiler: str
cuda_targets: str
least_coded_size: int
norm_parts: int
reads_lazy_flags: bool
thread_grain: int
tile: int

def lines_up(param: Tensor, other: Tensor, /) -> bool:
    """Whether `param` is dense, and `other` has each of its elements at the same offset."""

def add_squares(grads: list[Tensor], parts: Tensor, in_double: bool, /) -> list[Tensor]: ...
def drop_grads(groups: list[dict[str, Any]], /) -> None: ...
def zero_small_grads(groups: list[dict[str, Any]], /) -> list[Tensor]: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
