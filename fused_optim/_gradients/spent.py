"""What `step_in_backward` leaves in `.grad`: a tensor without memory, which refuses to be used."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_optim import _torch_compat
from fused_optim._tensors import local, placed_like

aten = torch.ops.aten

ACCUMULATED = (
    "step_in_backward has used and freed this gradient, and now another is added to it. "
    "Call step() or zero_grad() after each backward(). To accumulate, run all passes but the last "
    "inside `with handle.paused():`. If checkpoints share a weight or span devices, pass "
    "use_reentrant=False. Where a framework or a pipeline schedule runs several passes for one "
    "step, or a pass is meant for another model, use the ordinary loop."
)
READ = (
    "step_in_backward has used and freed this gradient, so {} cannot have it. Clipping, a "
    "GradScaler, another optimizer and anything else that needs .grad after backward() need the "
    "ordinary loop: call remove() on the handle. Only to log the norm, as Trainer does even with "
    "max_grad_norm=0, pass keep_norms=True."
)


class SpentGradient(Tensor):
    __torch_function__ = _torch_compat.no_torch_function

    norm_before: Tensor | None = None
    on_zero: weakref.WeakMethod[Callable[[], None]]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SpentGradient(size={tuple(self.shape)}, freed by step_in_backward)"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, *rest = args
        if operator is aten.zero_.default:
            if on_zero := first.on_zero():
                on_zero()
            return first
        if operator is aten.add_.Tensor and isinstance(first, cls):
            raise RuntimeError(ACCUMULATED)
        # What clip_grad_norm_ does to a gradient that it need not clip.
        if operator is aten._foreach_norm.Scalar and not kwargs:
            return [aten.linalg_vector_norm.default(grad, *rest) for grad in first]
        if operator is aten._foreach_mul_.Tensor:
            for grad in first:
                aten.mul_.Tensor(grad, *rest)
            return None
        if getattr(first, "norm_before", None) is not None:
            if operator is aten.linalg_vector_norm.default and rest in ([], [2]) and not kwargs:
                return first.norm_before.clone()
            if operator is aten.mul_.Tensor and bool(rest[0] == 1):
                return first
        raise RuntimeError(READ.format(operator))


def in_place_of(grad: Tensor, on_zero: Callable[[], None]) -> Tensor:
    """Under FSDP2, which adds to an existing gradient's shard, it is a DTensor too."""
    shard = local(grad)
    outline = torch.empty(shard.shape, device="meta")
    spent = _torch_compat.without_storage(SpentGradient, outline, shard.dtype, shard.device)
    # Weak, since the garbage collector cannot follow a parameter's reference to its gradient.
    spent.on_zero = weakref.WeakMethod(on_zero)
    return placed_like(grad, spent)


def is_spent(grad: Tensor | None) -> bool:
    return grad is not None and type(grad) is not Tensor and isinstance(local(grad), SpentGradient)
