"""Runs a kernel on dense copies of tensors that it cannot update in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _torch_compat
from fused_optim._tensors import widened


@dataclass
class Staged:
    param: Tensor
    grad: Tensor
    buffers: dict[str, Tensor]
    unstaged: dict[str, Any]  # counts, and 8-bit buffers, which always have the staged layout
    fresh: bool
    moves_every_row: bool  # also those that a sparse gradient leaves out

    def run(self, work: _fused_optim.WorkList, slot: int, grad_scale: Tensor | None) -> None:
        rows, grad = self._rows_and_their_grad()
        chosen = {name: buffer[rows] for name, buffer in self.buffers.items()}
        chosen_param = self.param[rows]

        strides = torch.empty_like(chosen_param, device="meta").stride()
        param = _laid_out(chosen_param, strides)
        buffers = {name: _laid_out(buffer, strides) for name, buffer in chosen.items()}
        dense_grad = _laid_out(grad, strides)
        if not work.fill(slot, param, dense_grad, self.unstaged | buffers, self.fresh):
            raise RuntimeError("fused_optim cannot reach the memory of a parameter or its state")
        work.run(slot, slot + 1)
        work.release(slot)

        if rows is not ... or param is not chosen_param:
            self.param[rows] = param
        for name, buffer in buffers.items():
            if rows is not ... or buffer is not chosen[name]:
                self.buffers[name][rows] = buffer
        if grad_scale is not None and dense_grad is not self.grad:
            self.grad.div_(grad_scale.to(self.grad.device))

    def _rows_and_their_grad(self) -> tuple[Any, Tensor]:
        grad = self.grad
        if grad.dtype != self.param.dtype or grad.layout != torch.strided:
            grad = grad.to(widened(self.param.dtype))
        if grad.is_sparse and not self.moves_every_row:
            grad = grad.coalesce()
            return tuple(grad.indices()), grad.values()
        return ..., grad.to_dense()


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The tensor itself if its memory holds its values at these strides, and otherwise a copy."""
    lazy = tensor.is_neg() or tensor.is_conj() or _torch_compat.is_zero_tensor(tensor)
    if tensor.stride() == strides and not lazy:
        return tensor
    return torch.empty_strided(
        tensor.shape, strides, dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)
