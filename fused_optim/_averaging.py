"""Swaps the averaged weights in and out."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import _fused_optim
from fused_optim._checks import Unusable
from fused_optim._layout import Layouts
from fused_optim._options import is_changed
from fused_optim._tensors import widened

if TYPE_CHECKING:
    from fused_optim._base import FusedOptimizer


@contextlib.contextmanager
def swapped_in(optimizer: "FusedOptimizer") -> Iterator[None]:
    averages = _averages(optimizer)
    weights = {param: param.detach().clone() for param in averages}
    status = optimizer._status
    was_in, status.average_is_in = status.average_is_in, True
    try:
        _assign(averages)
        yield
    finally:
        _assign(weights)
        status.average_is_in = was_in


def _averages(optimizer: "FusedOptimizer") -> dict[Tensor, Tensor]:
    groups = optimizer.param_groups
    averaged = [index for index, group in enumerate(groups) if is_changed(group, "ema_decay")]
    if not averaged:
        raise RuntimeError("ema_weights() needs an optimizer with ema_decay")
    averages, layouts = {}, Layouts(optimizer)
    for group_index in averaged:
        for index, param in enumerate(groups[group_index]["params"]):
            state = optimizer.state.get(param, {})
            if (average := state.get("ema")) is None:
                continue
            if not _is_plainly_sound(average, param):
                try:
                    layouts.of(param, groups[group_index]).check(state, param)
                except Unusable as cause:
                    raise cause.named(
                        "Cannot use the average of", groups, group_index, index
                    ) from None
            averages[param] = average
    return averages


def _is_plainly_sound(average: Tensor, param: Tensor) -> bool:
    return (
        type(average) is Tensor
        and average.dtype == widened(param.dtype)
        and _fused_optim.lines_up(param, average)
    )


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    # Not _foreach_copy_, which refuses lazy conjugates and would race on shared memory.
    for param, value in values.items():
        param.copy_(value)
