"""Runs a kernel on dense copies of tensors that it cannot update in place."""

from typing import Any

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _torch_compat
from fused_optim._state.counts import State
from fused_optim._state.quantized import is_quantized
from fused_optim._state.spec import StateSpec
from fused_optim._tensors import acts_as_plain_tensor, local, widened


class Staged:
    """This rank's part of a parameter, its gradient and its state."""

    def __init__(self, param: Tensor, grad: Tensor, state: State, spec: StateSpec, fresh: bool):
        self.param, self.grad, self.fresh = local(param), local(grad), fresh
        self.device = spec.count_device
        self.state = {key: local(state[key]) for key in spec.in_use}
        # Codes always have the staged layout.
        self.arrays = [key for key in spec.arrays if not is_quantized(state[key])]
        # Also those that a sparse gradient leaves out.
        self.moves_every_row = bool(spec.group.get("momentum")) or "ema" in spec.arrays

    def copy_in(self, work: _fused_optim.WorkList, slot: int) -> None:
        self._rows, grad = self._rows_and_their_grad()
        self._targets = [self.param, *(self.state[key] for key in self.arrays)]
        chosen = [t if self._rows is ... else t[self._rows] for t in self._targets]
        strides = torch.empty_like(chosen[0], device="meta").stride()
        self._copies = param, *arrays = [self._laid_out(tensor, strides) for tensor in chosen]
        self._dense_grad = self._laid_out(grad, strides)
        state = self.state | dict(zip(self.arrays, arrays, strict=True))
        if work.fill(slot, param, self._dense_grad, state, self.fresh) is not None:
            raise RuntimeError("fused_optim cannot reach the memory of a parameter or its state")

    def copy_out(self, work: _fused_optim.WorkList, slot: int, grad_scale: Tensor | None) -> None:
        work.release(slot)
        for target, copy in zip(self._targets, self._copies, strict=True):
            if self._rows is not ...:
                target[self._rows] = copy
            elif copy is not target:
                target.copy_(copy)
        if grad_scale is not None and self._dense_grad is not self.grad:
            self.grad.div_(grad_scale.to(self.grad.device))
        del self._copies, self._dense_grad

    def _rows_and_their_grad(self) -> tuple[Any, Tensor]:
        grad = self.grad
        if grad.dtype != self.param.dtype or grad.layout != torch.strided:
            grad = grad.to(widened(self.param.dtype))
        if grad.is_sparse and not self.moves_every_row:
            grad = grad.coalesce()
            return tuple(grad.indices()), grad.values()
        return ..., grad.to_dense()

    def _laid_out(self, tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
        """The tensor itself if its memory holds its values at these strides, or else a copy."""
        lazy = tensor.is_neg() or tensor.is_conj() or _torch_compat.is_zero_tensor(tensor)
        is_plain = tensor.device == self.device and acts_as_plain_tensor(tensor) and not lazy
        if is_plain and tensor.stride() == strides:
            return tensor
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=self.device)
        copy.copy_(tensor)
        return copy
