"""The kinds of tensor: dtypes, DTensors and other subclasses."""

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _torch_compat

HALF_DTYPES = (torch.float16, torch.complex32)
NARROW_DTYPES = (torch.bfloat16, *HALF_DTYPES)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype in NARROW_DTYPES else dtype


is_dtensor = _fused_optim.is_dtensor
local = _fused_optim.shard_of  # this rank's shard of a DTensor, and any other tensor as it is
acts_as_plain_tensor = _torch_compat.acts_as_plain_tensor


def placed_like(param: Tensor, shard: Tensor) -> Tensor:
    """The inverse of `local`, for a tensor that goes with `param`."""
    return _torch_compat.dtensor_around(shard, param) if is_dtensor(param) else shard


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
