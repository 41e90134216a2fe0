"""Layers that are faster on a CPU than torch's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag


def uniform_int16(like: Tensor) -> Tensor:
    """Four from each 64-bit draw. Drawing is a quarter of an MLP step with nn.Dropout on a CPU."""
    draws = torch.empty(-(-like.numel() // 4), dtype=torch.int64, device=like.device)
    return draws.random_(-(2**63), None).view(torch.int16).as_strided(like.shape, like.stride())


def nonzero_places(values: Tensor) -> Tensor:
    """In the flattened tensor. NumPy finds them five times as fast as torch."""
    return torch.from_numpy(np.flatnonzero(values.numpy() != 0))


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        if self.p == 0:
            return values
        kept = uniform_int16(values) >= round((self.p - 0.5) * 2**16)
        return values * kept.view(torch.uint8).to(values.dtype).mul_(1 / (1 - self.p))


class SparseLinear(nn.Linear):
    """After ReLU and dropout most inputs are zero, and a CPU gains by skipping them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight = nn.Parameter(self.weight.T.contiguous().T)  # an input's weights side by side

    def forward(self, values: Tensor) -> Tensor:
        if not values.is_cpu or torch.is_autocast_enabled("cpu"):  # bfloat16 units need it dense
            return super().forward(values)
        product: Tensor = _SparseProduct.apply(values, self.weight.T)  # type: ignore[no-untyped-call, unused-ignore]
        return product + self.bias


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sparse: Tensor, dense: Tensor) -> Tensor:
        context.save_for_backward(sparse, dense)
        return _product(sparse, dense)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        sparse, dense = context.saved_tensors
        sparse_grad = grad @ dense.T if context.needs_input_grad[0] else None
        return sparse_grad, _product(sparse.T, grad)


def _product(sparse: Tensor, dense: Tensor) -> Tensor:
    # embedding_bag is twice as fast as torch.sparse.mm.
    sparse, dense = sparse.detach().contiguous(), dense.detach().contiguous()
    rows, width = sparse.shape
    places = nonzero_places(sparse)
    starts = torch.searchsorted(places, torch.arange(rows) * width)
    columns, values = places % width, sparse.take(places)
    return embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=values)
