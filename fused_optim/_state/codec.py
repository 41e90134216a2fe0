"""Converts 8-bit state to and from ordinary tensors. csrc/formats/blocks.h defines the format.

Masks are int16 zeros and ones: on the CPU, torch's `where` and comparisons are many times slower.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from _fused_optim import block, lines_up

INFINITE_LEVEL = 0x7F8
# Elements converted at once. The temporaries are then small, and on the CPU stay in the cache.
CPU_PART, GPU_PART = 2**19, 2**25


def blocks_in(tensor: Tensor) -> int:
    return -(-tensor.numel() // block)


def zeros(like: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    codes = torch.zeros_like(like, dtype=torch.int8 if signed else torch.uint8)
    return codes, codes.new_zeros(blocks_in(like), dtype=torch.int16)


def encode(values: Tensor, like: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    """Codes in the layout of `like`, rounded to nearest, and their scales."""
    codes, scales = zeros(like, signed)
    if not (values.dtype in (torch.bfloat16, torch.float32) and lines_up(codes, values)):
        values = torch.empty_like(codes, dtype=torch.float32).copy_(values)
    not_finite = 127 if signed else 255
    for part, part_codes, part_scales in _in_parts(values.detach(), codes, scales):
        # Cutting a float32 to its upper half does not change its nearest level.
        bits = part.view(torch.int16)
        bits = _in_blocks(bits if part.element_size() == 2 else bits[1::2])
        level = ((bits & 0x7FFF).clamp_(max=INFINITE_LEVEL << 4) + 8) >> 4
        finite = (INFINITE_LEVEL - level).sign_()
        scale = ((level * finite).amax(dim=1, keepdim=True) - (not_finite - 1)).clamp_(min=0)
        code = (level - scale).clamp_(min=0 if signed else 1) * level.sign()
        code = torch.maximum(code * finite, (1 - finite) * not_finite)
        if signed:
            code |= bits >> 8 & 0x80
        part_codes.view(torch.uint8).copy_(code.flatten()[: len(part)])
        part_scales.copy_(scale.flatten())
    return codes, scales


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """Every value of a code is a bfloat16, so this loses nothing."""
    signed = codes.dtype == torch.int8
    not_finite = 127 if signed else 255
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    for part, part_codes, part_scales in _in_parts(values, codes, scales):
        stored = _in_blocks(part_codes).to(torch.int16)
        code = stored & not_finite
        level = (code + part_scales[:, None]) * code.sign()
        finite = (not_finite - code).sign_()
        bits = torch.maximum(level * finite, (1 - finite) * INFINITE_LEVEL) << 4
        if signed:
            bits |= stored & -0x8000
        part.view(torch.int16).copy_(bits.flatten()[: len(part)])
    return values


def _in_parts(values: Tensor, codes: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = CPU_PART if codes.is_cpu else GPU_PART
    flat = (dense.as_strided((dense.numel(),), (1,)).split(size) for dense in (values, codes))
    return zip(*flat, scales.split(size // block), strict=True)


def _in_blocks(flat: Tensor) -> Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % block)).view(-1, block)
