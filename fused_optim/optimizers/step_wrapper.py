"""Gives `step` torch's hooks and profiler label, and keeps it out of torch.compile's graphs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

from fused_optim import _torch_compat
from fused_optim._torch_compat import is_step_observed

_Step = TypeVar("_Step", bound=Callable[..., Any])

is_compiling = torch.compiler.is_compiling


def wrap_only_when_observed(step: _Step) -> _Step:
    """Torch's wrapper for hooks and the profiler costs more than a small step does."""
    observed_step = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return opaque_wrapper(self, *args, **kwargs)
        # Where a subclass has a step of its own, torch has wrapped that one.
        if is_step_observed(self) and inspect.unwrap(type(self).step) is step:
            return observed_step(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    opaque_wrapper = _torch_compat.disable_dynamo(wrapper)
    # Dynamo inlines the branch above. Where it meets this frame by itself, it must keep out.
    hidden: Any = _torch_compat.hide_from_dynamo(wrapper)
    hidden.hooked = True  # so that torch does not wrap it again
    return cast(_Step, hidden)
