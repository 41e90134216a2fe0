"""Converts 8-bit state to and from ordinary tensors. csrc/formats/blocks.h defines the format."""

import torch
from torch import Tensor

import _fused_optim
from fused_optim._tensors import acts_as_plain_tensor


def blocks_in(tensor: Tensor) -> int:
    return -(-tensor.numel() // _fused_optim.block)


def zeros(like: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes in the layout of `like`, and their scales. `dtype` is int8, or uint8 without a sign."""
    codes = torch.zeros_like(like, dtype=dtype)
    return codes, codes.new_zeros(blocks_in(like), dtype=torch.int16)


def encode(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Rounds to nearest."""
    is_ready = values.dtype in (torch.bfloat16, torch.float32) and acts_as_plain_tensor(values)
    if not (is_ready and _fused_optim.lines_up(codes, values)):
        values = torch.empty_like(codes, dtype=torch.float32).copy_(values)
    _fused_optim.encode(values, codes, scales)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """Every value of a code is a bfloat16, so this loses nothing."""
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    _fused_optim.decode(values, codes, scales)
    return values
