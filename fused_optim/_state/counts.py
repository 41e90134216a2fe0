"""Step counts and a rule's other scalars. A kernel takes each as one float on its own device."""

import math
from collections import defaultdict
from collections.abc import Iterable
from numbers import Real
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fused_optim._checks import Unusable, check_memory
from fused_optim._options import Group
from fused_optim._tensors import acts_as_plain_tensor, local

State = dict[str, Any]

COUNTS = ("step", "ema_step")
CPU = torch.device("cpu")


def _is_float_tensor(count: object) -> TypeGuard[Tensor]:
    return isinstance(count, Tensor) and count.dtype in (torch.float32, torch.float64)


def is_ready(count: object, device: torch.device) -> bool:
    return _is_float_tensor(count) and count.device == device and acts_as_plain_tensor(count)


def as_tensor(count: Any, device: torch.device, group: Group) -> Tensor:
    """A tensor stays where it is, and a number goes to `device`."""
    if _is_float_tensor(count) and acts_as_plain_tensor(local(count)):
        return local(count)
    # The dtype that torch's classes choose.
    is_double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
    dtype = torch.float64 if is_double else torch.float32
    return torch.full((), float(count), dtype=dtype, device=device)


def check(count: Any, key: str) -> None:
    """The value of a count on a GPU is not looked at, which would wait for the device."""
    if isinstance(count, Tensor) and count.numel() == 1 and not count.is_meta:
        check_memory(count, f"state {key!r}")
        if not count.is_cpu or type(count) is not Tensor:
            return
    elif not isinstance(count, Real):
        raise Unusable(f"state {key!r} must be one number, not {count!r}")
    if key in COUNTS and not 0 <= float(count) < math.inf:
        raise Unusable(f"state {key!r} must be a count of steps, not {float(count)}")


def is_on_gpu(count: object) -> bool:
    return type(count) is Tensor and count.is_cuda and count.numel() == 1


def move(entries: Iterable[tuple[State, str, torch.device]]) -> None:
    """Moves each `state[key]` to its device, in one copy for each device."""
    batches = defaultdict(list)
    for state, key, device in entries:
        if (count := state[key]).device != device:
            batches[count.device, count.dtype, device].append((state, key))
    for (_, _, device), batch in batches.items():
        moved = torch.stack([state[key].reshape(()) for state, key in batch]).to(device)
        for (state, key), count in zip(batch, moved.unbind(), strict=True):
            # Some file formats refuse tensors that share memory. On a GPU a clone is a launch.
            state[key] = count.clone() if device == CPU else count
