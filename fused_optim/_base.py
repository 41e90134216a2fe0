"""What the optimizers share: the methods that take the place of torch's."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import (
    Optimizer,
    StateDict,
)

import _fused_optim
from fused_optim import _averaging, _checkpoint, _gaps, _norm, _options
from fused_optim._step_wrapper import is_compiling, is_profiling, wrap_only_when_observed

_Loss = TypeVar("_Loss")


def _zero(grads: list[torch.Tensor]) -> None:
    plain = []
    for grad in grads:
        if grad.grad_fn is not None:
            grad.detach_()
        elif grad.requires_grad:
            grad.requires_grad_(False)
        if type(grad) is torch.Tensor and not grad.is_sparse:
            plain.append(grad)
        else:
            grad.zero_()
    if plain:
        torch._foreach_zero_(plain)


def _check(group: Mapping[str, Any]) -> None:
    _options.check(group)
    if _options.needs_norm(group):
        _norm.check_not_a_share(group["params"])


@dataclass
class _Status:
    """An object of its own, so that writes reach it through a wrapper such as Lightning's."""

    grad_norm: torch.Tensor | None = None
    skipped_steps: torch.Tensor | None = None
    average_is_in: bool = False


class FusedOptimizer(Optimizer):
    """Goes in front of a torch.optim class in the list of bases."""

    _algorithm: ClassVar[_fused_optim.Algorithm]
    _torch_class: ClassVar[type[Optimizer]]

    def _add_options(
        self, options: Mapping[str, object], fused: bool | None, **own: object
    ) -> None:
        _options.check_names(options, type(self).__name__)
        _options.install(self, {**options, **own})
        for group in self.param_groups:
            _check(group)
        self._status = _Status()
        if fused:
            for clash in ("differentiable", "foreach"):
                if self.defaults[clash]:
                    raise RuntimeError(f"`fused` and `{clash}` cannot be `True` together.")
            # Only on request, as in torch: Lightning refuses to clip gradients once it is set.
            self._step_supports_amp_scaling = True

    def _initial_state(self) -> float:
        return 0.0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_status": replace(self._status, average_is_in=False)}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's global norm before clipping, with `max_grad_norm` or `skip_nonfinite`."""
        norm = self._status.grad_norm
        groups = self.param_groups
        is_double = any(
            p.dtype.to_real() == torch.float64 for group in groups for p in group["params"][:1]
        )
        return norm if norm is None or is_double else norm.float()

    @property
    def skipped_steps(self) -> int:
        """How many steps `skip_nonfinite` has skipped. Reading it waits for the device."""
        skipped = self._status.skipped_steps
        return 0 if skipped is None else int(skipped)

    def ema_weights(self) -> AbstractContextManager[None]:
        """Within this block the parameters hold their averages. Afterwards they are as before."""
        return _averaging.swapped_in(self)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    @wrap_only_when_observed
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    def _update(self, only: list[tuple[int, int]] | None = None) -> None:
        status, groups = self._status, self.param_groups
        if status.average_is_in:
            raise RuntimeError("step() inside ema_weights() would update the averaged weights")
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        norm = skip = None
        if any(map(_options.needs_norm, groups)):
            norm, skip = _norm.measure(groups, grad_scale, found_inf)
        if skip is not None:
            found_inf, skipped = skip, _norm.counter(status.skipped_steps, skip.device)

        work = self._algorithm.step(groups, self.state, grad_scale, found_inf, norm, only)
        if work is not None:
            _gaps.complete(self, work, grad_scale, found_inf)

        status.grad_norm = norm
        if skip is not None:
            status.skipped_steps = skipped.add_(skip)  # in place, so that graph replays count

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every gradient to None or, with `set_to_none=False`, to zero."""
        if is_compiling() or is_profiling():
            super().zero_grad(set_to_none)
        elif set_to_none:
            _fused_optim.drop_grads(self.param_groups)
        elif others := _fused_optim.zero_small_grads(self.param_groups):
            _zero(others)

    @_disable_dynamo
    def state_dict(self) -> StateDict:
        """Return the state in the form that torch.optim's class saves and loads."""
        with self.register_state_dict_post_hook(_checkpoint.put_in_torchs_form, prepend=True):
            return super().state_dict()

    @_disable_dynamo
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load our checkpoint or torch.optim's. One that does not fit changes nothing."""
        loading = _checkpoint.Loading(self)
        with (
            self.register_load_state_dict_pre_hook(loading.take_buffers),
            self.register_load_state_dict_post_hook(loading.put_buffers, prepend=True),
        ):
            super().load_state_dict(state_dict)
