"""The entries of one parameter's state: step counts, buffers and 8-bit codes."""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.optim.optimizer import _get_scalar_dtype

import _fused_optim
from fused_optim import _checks, _codes
from fused_optim._checks import Unusable
from fused_optim._options import value_in
from fused_optim._routes import Group, why_no_kernel
from fused_optim._tensors import HALF_DTYPES, is_dtensor, local, widened

State = dict[str, Any]

COUNTS = ("step", "ema_step")


def buffer_dtype(param: Tensor, group: Group) -> torch.dtype:
    """That of a buffer which is not held as codes, and of every buffer in a checkpoint."""
    wanted: torch.dtype | None = value_in(group, "state_dtype")
    half = param.dtype in HALF_DTYPES
    if (wanted is None and not half) or why_no_kernel(param, group):
        return param.dtype
    if wanted is None or param.is_complex():  # the second moment of float16 would underflow
        return widened(param.dtype)
    return torch.bfloat16 if wanted is torch.int8 else wanted


def is_float_tensor(count: object) -> TypeGuard[Tensor]:
    return isinstance(count, Tensor) and count.dtype in (torch.float32, torch.float64)


def is_ready_count(count: object, param: Tensor) -> bool:
    """The kernels take a step count as one float on the parameter's device."""
    return is_float_tensor(count) and count.device == param.device and not is_dtensor(count)


def as_count(count: Any, param: Tensor, group: Group) -> Tensor:
    if is_float_tensor(count):
        return local(count).to(param.device)
    dtype = _get_scalar_dtype(is_fused=group.get("fused"))
    return torch.full((), float(count), dtype=dtype, device=param.device)


def code_keys(name: str) -> tuple[str, str]:
    return f"{name}_codes", f"{name}_scales"


def holds(state: State, name: str) -> bool:
    return state.get(name) is not None or code_keys(name)[0] in state


def check_codes(state: State, name: str, param: Tensor) -> None:
    codes_key, scales_key = code_keys(name)
    codes, scales = state[codes_key], state.get(scales_key, False)
    _checks.check_beside(codes, f"state {codes_key!r}", local(param))
    _checks.check_memory(codes, f"state {codes_key!r}")
    if codes.element_size() != 1 or not _fused_optim.lines_up(codes, codes):
        raise Unusable(f"state {codes_key!r} must be a dense 8-bit tensor")
    blocks = _codes.blocks_in(codes)
    found = isinstance(scales, Tensor) and (scales.shape, scales.dtype, scales.device)
    if found != ((blocks,), torch.int16, codes.device) or not scales.is_contiguous():
        raise Unusable(f"state {scales_key!r} must be {blocks} int16 beside the codes")
    _checks.check_memory(scales, f"state {scales_key!r}")


def take_values(state: State, name: str, param: Tensor) -> Tensor | None:
    """Removes an array from `state`, and returns it as an ordinary tensor like the parameter."""
    values: Tensor | None = state.pop(name, None)
    codes, scales = (state.pop(key, None) for key in code_keys(name))
    if values is None and codes is not None:
        values = _codes.decode(codes, scales)
        if is_dtensor(param):
            shard, values = values, torch.empty_like(param, dtype=values.dtype)
            local(values).copy_(shard)
    return values
