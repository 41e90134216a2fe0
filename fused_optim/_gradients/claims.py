"""Ties a parameter to the handle that updates it during the backward pass."""

import math
from collections import OrderedDict
from typing import Any, Protocol

import torch
from torch import Tensor

from fused_optim._gradients import spent, updated
from fused_optim._tensors import is_dtensor, local

_ATTRIBUTE = "_step_in_backward"


class Owner(Protocol):
    def on_gradient(self, claim: "Claim") -> None: ...
    def give_way_to(self, successor: Any) -> None: ...


class Claim:
    """It hangs on the parameter, so that the optimizer lives exactly as long as the model.

    Inside the hook, where the garbage collector cannot look, it would keep both alive for good.
    """

    def __init__(self, param: Tensor, owner: Owner) -> None:
        if earlier := vars(param).get(_ATTRIBUTE):
            earlier.owner.give_way_to(owner)
        self.param, self.owner = param, owner
        self.places: list[tuple[int, int]] = []  # each a group's index and the index in it
        self.bytes = _bytes_on_each_rank(param)
        self.is_zeroed = False  # the ordinary loop would hold a gradient of zeros
        self._marker: Tensor | None = None
        is_trained = param.requires_grad  # torch refuses a hook on a frozen parameter
        self._hook = param.requires_grad_().register_post_accumulate_grad_hook(_on_gradient)
        param.requires_grad_(is_trained)
        vars(param)[_ATTRIBUTE] = self

    @staticmethod
    def is_wanted(param: Tensor) -> bool:
        """Also for a frozen parameter, which may be unfrozen, unless that would be a takeover."""
        can_thaw = (param.is_floating_point() or param.is_complex()) and not param.is_inference()
        return param.requires_grad or (can_thaw and not vars(param).get(_ATTRIBUTE))

    def __reduce__(self) -> Any:
        """A copy of the parameter has no claim. Even `weights_only` loads what it has instead."""
        return OrderedDict, ()

    def release(self) -> None:
        updated.unguard(self.param)
        self.clear()
        self._hook.remove()
        vars(self.param).pop(_ATTRIBUTE, None)

    @property
    def is_spent(self) -> bool:
        return self._marker is not None and self.param.grad is self._marker

    def spend(self, keeps_norm: bool) -> None:
        """Frees the gradient, and leaves a marker that raises an error if it is used."""
        param = self.param
        grad: Any = param.grad
        if self._marker is None:
            self._marker = spent.in_place_of(grad, self._zero)
        try:
            param.grad = self._marker
        except RuntimeError:  # the parameter has moved to another device, dtype or shape
            param.grad = self._marker = spent.in_place_of(grad, self._zero)
        self.is_zeroed = False
        if keeps_norm:
            vars(local(self._marker))["norm_before"] = torch.linalg.vector_norm(
                local(grad).detach()
            )

    def clear(self) -> None:
        if (param := self.param).grad is self._marker:
            param.grad = None

    def _zero(self) -> None:
        self.clear()
        self.is_zeroed = True


def _bytes_on_each_rank(param: Any) -> int:
    """The same number on all ranks, which have to fill their buckets alike for a rule's sums."""
    if not is_dtensor(param):
        return 0 if torch.nn.parameter.is_lazy(param) else int(param.numel() * param.element_size())
    places = enumerate(param.placements)
    shards = math.prod(
        param.device_mesh.size(at) for at, place in places if not place.is_replicate()
    )
    return int(param.numel() * param.element_size() // shards)


def _on_gradient(param: Tensor) -> None:
    if claim := vars(param).get(_ATTRIBUTE):
        claim.owner.on_gradient(claim)
