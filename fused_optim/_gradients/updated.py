"""A weight that `step_in_backward` has updated, for the rest of that backward pass."""

from typing import Any, cast

from torch import Tensor, nn

from fused_optim import _torch_compat

READ_TOO_LATE = (
    "step_in_backward has updated this weight, and a checkpoint or a hook now reads it again. If "
    "checkpoints share it, pass use_reentrant=False. If one uses it without its gradient, give "
    "that one a clone. Otherwise use the ordinary loop."
)


_GET_GRAD = cast(Any, Tensor.grad).__get__


class UpdatedParameter(nn.Parameter):
    """Autograd notices a changed weight that it has saved, but not one that is read anew."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = _torch_compat.no_torch_function(function, types, args, kwargs or {})
        node = _torch_compat.running_autograd_node()
        # The hooks of the parameters themselves run in AccumulateGrad, and change no gradient.
        is_computing = node is not None and not node.name().endswith("AccumulateGrad")
        if is_computing and isinstance(result, Tensor) and function != _GET_GRAD:
            raise RuntimeError(READ_TOO_LATE)
        return result


def guard(param: Tensor) -> None:
    if type(param) is nn.Parameter:
        param.__class__ = UpdatedParameter


def unguard(param: Tensor) -> None:
    if type(param) is UpdatedParameter:
        param.__class__ = nn.Parameter  # type: ignore[assignment]
