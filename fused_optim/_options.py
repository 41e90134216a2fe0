"""The settings that fused_optim adds to torch's. All but `norm_group` are keys of the groups."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, TypedDict, Union

import torch
from torch.optim import Optimizer

Group = dict[str, Any]
NormGroup = Union["torch.distributed.ProcessGroup", Literal["local"], None]


class Options(TypedDict, total=False):
    """The keyword arguments that every class takes."""

    max_grad_norm: float | None
    """Clip the gradients to this global L2 norm, inside the update."""
    skip_nonfinite: bool
    """A step with an inf or NaN gradient changes nothing."""
    norm_group: NormGroup
    """The ranks that hold different parameters and share one norm, or "local" for none."""
    ema_decay: float | None
    """Keep a moving average of the weights, for `ema_weights()`."""
    master_weights: bool
    """Keep 16 more bits of each bfloat16 weight, which makes an exact float32."""
    state_dtype: torch.dtype | str | None
    """torch.float32, torch.bfloat16 or torch.int8, or one of their names."""
    stochastic_rounding: bool
    """False rounds 16-bit values to nearest, which loses small updates."""


DEFAULTS: dict[str, Any] = {
    "max_grad_norm": None,
    "skip_nonfinite": False,
    "ema_decay": None,
    "master_weights": False,
    "state_dtype": None,
    "stochastic_rounding": True,
    "bias_correction": True,
}
# These say how values are stored. Given to the constructor, they win over a checkpoint's.
STORAGE = ("master_weights", "state_dtype", "stochastic_rounding")
STATE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}

_FLAG = ("True or False", lambda value: isinstance(value, bool))
_VALID: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_grad_norm": ("None or above 0", lambda value: _number(value) > 0),
    "ema_decay": ("None, or at least 0 and below 1", lambda value: 0 <= _number(value) < 1),
    "state_dtype": (
        f"None, or the dtype or the name of one of {list(STATE_DTYPES)}",
        lambda value: dtype_name(value) in STATE_DTYPES,
    ),
}


def _number(value: object) -> float:
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def state_dtype_in(group: Mapping[str, Any]) -> torch.dtype | None:
    return STATE_DTYPES.get(dtype_name(group.get("state_dtype")))


def value_in(group: Mapping[str, Any], name: str) -> Any:
    return group.get(name, DEFAULTS[name])


def is_changed(group: Mapping[str, Any], name: str) -> bool:
    return value_in(group, name) is not DEFAULTS[name]


def needs_norm(group: Mapping[str, Any]) -> bool:
    return group.get("max_grad_norm") is not None or bool(group.get("skip_nonfinite"))


def storage_in(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in STORAGE if options.get(name) is not None}


def check_names(options: Mapping[str, object], caller: str) -> None:
    for name in sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(f"{caller}.__init__() got an unexpected keyword argument {name!r}")


def check(group: Mapping[str, Any]) -> None:
    for name in DEFAULTS:
        expected, is_valid = _VALID.get(name, _FLAG)
        if is_changed(group, name) and not is_valid(group[name]):
            raise ValueError(f"Invalid {name} value: {group[name]!r}; it must be {expected}")
    if state_dtype_in(group) is torch.int8 and is_changed(group, "stochastic_rounding"):
        raise ValueError(
            "state_dtype=torch.int8 needs stochastic_rounding: rounded to nearest, "
            "an 8-bit moment would neither grow nor decay"
        )


def install(optimizer: Optimizer, options: Mapping[str, object]) -> None:
    """Only a changed option becomes a group key, so that checkpoints are otherwise torch's own."""
    check(options)
    for name in DEFAULTS:
        if is_changed(options, name):
            optimizer.defaults[name] = options[name]
            for group in optimizer.param_groups:
                group.setdefault(name, options[name])
