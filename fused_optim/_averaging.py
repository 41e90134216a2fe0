"""Swaps the averaged weights in and out."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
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


@dataclass
class Batch:
    """Parameters of one class, dtype and device, which torch can copy in one call."""

    params: list[Tensor] = field(default_factory=list)
    averages: list[Tensor] = field(default_factory=list)


@contextlib.contextmanager
def swapped_in(optimizer: "FusedOptimizer") -> Iterator[None]:
    batches = _batches(optimizer)
    with torch.no_grad():
        weights = [[param.clone() for param in batch.params] for batch in batches]
    status = optimizer._status
    was_in, status.average_is_in = status.average_is_in, True
    try:
        _assign(batches, [batch.averages for batch in batches])
        yield
    finally:
        _assign(batches, weights)
        status.average_is_in = was_in


def _batches(optimizer: "FusedOptimizer") -> list[Batch]:
    groups = optimizer.param_groups
    averaged = [index for index, group in enumerate(groups) if is_changed(group, "ema_decay")]
    if not averaged:
        raise RuntimeError("ema_weights() needs an optimizer with ema_decay")
    batches: defaultdict[object, Batch] = defaultdict(Batch)
    layouts = Layouts(optimizer)
    for group_index in averaged:
        for index, param in enumerate(groups[group_index]["params"]):
            state = optimizer.state.get(param, {})
            if (average := state.get("ema")) is None:
                continue
            if not _is_plainly_sound(average, param):
                try:
                    layouts.of(param, groups[group_index]).check(state, param)
                except Unusable as cause:
                    what = cause.naming(groups, group_index, index)
                    raise RuntimeError(f"Cannot use the average of {what}") from None
            batch = batches[type(param), param.dtype, param.device]
            batch.params.append(param)
            batch.averages.append(average)
    return list(batches.values())


def _is_plainly_sound(average: Tensor, param: Tensor) -> bool:
    return (
        type(average) is Tensor
        and average.dtype == widened(param.dtype)
        and _fused_optim.lines_up(param, average)
    )


def _assign(batches: list[Batch], values: list[list[Tensor]]) -> None:
    with torch.no_grad():
        for batch, sources in zip(batches, values, strict=True):
            if type(batch.params[0]) in (Tensor, torch.nn.Parameter):
                torch._foreach_copy_(batch.params, sources)
                continue
            for param, source in zip(batch.params, sources, strict=True):
                param.copy_(source)
