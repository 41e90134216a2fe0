"""The kinds of tensor: dtypes, DTensors and other subclasses."""

import sys
from typing import Any

import torch
from torch import Tensor

from fused_optim import _torch_compat

HALF_DTYPES = (torch.float16, torch.complex32)
NARROW_DTYPES = (torch.bfloat16, *HALF_DTYPES)
WIDE_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype in NARROW_DTYPES else dtype


def is_dtensor(tensor: object) -> bool:
    # There can be none before the module is imported, and importing it is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor; any other tensor as it is."""
    return _torch_compat.shard_of(tensor) if is_dtensor(tensor) else tensor


def placed_like(param: Tensor, shard: Tensor) -> Tensor:
    """The inverse of `local`, for a tensor that goes with `param`."""
    return _torch_compat.dtensor_around(shard, param) if is_dtensor(param) else shard


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def acts_as_plain_tensor(tensor: Tensor) -> bool:
    kind: Any = type(tensor)
    if kind is Tensor:
        return True
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    default_functions = (_torch_compat.no_torch_function, Tensor.__torch_function__.__func__)  # type: ignore[attr-defined]
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and function in default_functions
