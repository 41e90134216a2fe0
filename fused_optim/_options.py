"""The settings that fused_optim adds to torch's. All but `norm_group` are keys of the groups."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, Union

import torch
from torch.optim import Optimizer

import _fused_optim

Group = dict[str, Any]
NormGroup = Union["torch.distributed.ProcessGroup", Literal["local"], None]


class OptionsButClipping(TypedDict, total=False):
    """For a class that has a `max_grad_norm` among the arguments of the class that it replaces."""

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


class Options(OptionsButClipping, total=False):
    """The keyword arguments that every class takes. csrc/bindings/options.cpp has their ranges."""

    max_grad_norm: float | None
    """Clip the gradients to this global L2 norm, inside the update."""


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


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def state_dtype_in(group: Mapping[str, Any]) -> torch.dtype | None:
    return _fused_optim.state_dtype_in({"state_dtype": group.get("state_dtype")})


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


def check_not_negative(**settings: Any) -> None:
    """For the constructor of a class that has none of torch's to check its arguments."""
    for name, value in settings.items():
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        if not value >= 0:
            raise ValueError(f"Invalid {name} value: {value}; it must be at least 0")


def install(optimizer: Optimizer, options: Mapping[str, object]) -> None:
    """Only a changed option becomes a group key, so that checkpoints are otherwise torch's own."""
    _fused_optim.check_options(dict(options))
    for name in DEFAULTS:
        if is_changed(options, name):
            optimizer.defaults[name] = options[name]
            for group in optimizer.param_groups:
                group.setdefault(name, options[name])
