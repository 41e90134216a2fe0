"""`zero_grad(set_to_none=False)`."""

import torch

import _fused_optim
from fused_optim import _torch_compat
from fused_optim._options import Group


def zero_in_place(groups: list[Group]) -> None:
    plain = []
    for grad in _fused_optim.zero_small_grads(groups):
        if grad.grad_fn is not None:
            grad.detach_()
        elif grad.requires_grad:
            grad.requires_grad_(False)
        if type(grad) is torch.Tensor and not grad.is_sparse:
            plain.append(grad)
        else:
            grad.zero_()
    if plain:
        _torch_compat.foreach_zero(plain)
        # Torch leaves this out on CUDA, and autograd would accept a graph that saved a gradient.
        torch.autograd.graph.increment_version(plain)
