"""What the optimizers share: the methods that take the place of torch's."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

import _fused_optim
from fused_optim import _options, _torch_compat
from fused_optim._distributed.sums import add_across_ranks
from fused_optim._distributed.wrappers import Wrapping
from fused_optim._gradients.skips import should_skip
from fused_optim._gradients.zeroing import zero_in_place
from fused_optim._options import Group, NormGroup, needs_norm
from fused_optim._rule import params_of
from fused_optim._slow_path import plan, traced
from fused_optim._state.loading import Loading
from fused_optim._state.saving import put_in_torchs_form
from fused_optim._torch_compat import is_profiling, tracer
from fused_optim.optimizers import foreign_arguments, released_pickles
from fused_optim.optimizers.status import RESUME_FROM_AVERAGE, Status
from fused_optim.optimizers.step_wrapper import is_compiling, wrap_only_when_observed
from fused_optim.optimizers.weights import OtherWeights

_Loss = TypeVar("_Loss")
Skip = Tensor | int | None  # not zero if a step is skipped. A tensor may be on a GPU

_fused_optim.connect(add_across_ranks=add_across_ranks)


class FusedOptimizer(OtherWeights):
    """Goes in front of the replaced class in the list of bases, if that is torch's."""

    def _add_options(self, options: Any, fused: bool | None, **own: object) -> None:
        """Ends each constructor, after torch's has made the groups."""
        foreign_arguments.refuse(options, type(self).__name__)
        _options.check_names(options, type(self).__name__)
        _options.install(self, {**options, **own})
        status = self._status
        status.norm.group, status.is_constructed = options.get("norm_group"), True
        status.wrapping = Wrapping.of(params_of(self))
        status.chosen_storage = [_options.storage_in(options | c) for c in status.chosen_storage]
        for group in self.param_groups:
            self._check_group(group)
        if fused:
            for clash in ("differentiable", "foreach"):
                if self.defaults.get(clash):
                    raise RuntimeError(f"`fused` and `{clash}` cannot be `True` together.")
            # Only on request, as in torch: Lightning refuses to clip gradients once it is set.
            _torch_compat.take_over_unscaling(self)

    def add_param_group(self, param_group: Group) -> None:
        # Every constructor comes by here, also that of a subclass which leaves out ours.
        if not hasattr(self, "_status"):
            self._status = Status()
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
        except ValueError:
            self.param_groups.pop()
            raise
        self._status.chosen_storage.append(_options.storage_in(param_group))

    def _check_group(self, group: Group) -> None:
        status = self._status
        # ZeRO puts its arguments into each group as well.
        if (
            status.is_constructed
            and group.pop("norm_group", self.norm_group) is not self.norm_group
        ):
            raise ValueError("norm_group belongs to the whole optimizer, and not to a group")
        _fused_optim.check_options(group)
        status.wrapping.check_suits(group)
        if status.is_constructed and needs_norm(group):
            status.norm.check_covers(group["params"], status.wrapping, ValueError)
        if group.get("master_weights"):
            for param in group["params"]:
                is_frozen = isinstance(param, torch.nn.Parameter) and not param.requires_grad
                obstacle = self._algorithm.obstacle_to(group, param, param, None)
                if obstacle is _fused_optim.float16_master and not is_frozen:
                    raise ValueError(obstacle.reason)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_status": self._status}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(released_pickles.upgraded(state))
        if not hasattr(self, "_status"):  # a subclass's own __getstate__ has left it out
            self._status = Status()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global norm before clipping, with `max_grad_norm` or `skip_nonfinite`."""
        if (norm := self._status.grad_norm) is None:
            return None
        firsts = [p for group in self.param_groups for p in group["params"][:1]]
        is_double = any(p.dtype.to_real() == torch.float64 for p in firsts)
        return norm.to(torch.float64 if is_double else torch.float32, copy=True)

    @property
    def norm_group(self) -> NormGroup:
        """The constructor's option. Set it here if the process group is made later."""
        return self._status.norm.group

    @norm_group.setter
    def norm_group(self, group: NormGroup) -> None:
        self._status.norm.group = group

    @property
    def skipped_steps(self) -> int:
        """How many steps `skip_nonfinite` has skipped. Reading it waits for the device."""
        return int(self._status.skips)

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
        early_steps = self._status.early_steps
        if early_steps is None or not early_steps.has_taken_step():
            self._update()
        return loss

    def _update(self, only: list[tuple[int, int]] | None = None, is_last: bool = True) -> Skip:
        """`only` names parameters by group and index, for a step that is taken in several parts."""
        status, groups = self._status, self.param_groups
        if status.average_is_in:
            status.check_weights_are_live("step()", "update the averaged weights")
        if tracing := tracer():
            traced.step(self, tracing)
            return None
        if self._algorithm.sums:
            status.wrapping.check_tensors_are_whole(groups, self._rule_name())
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        norm = skip = None
        for group in groups:
            if ("max_grad_norm" in group or "skip_nonfinite" in group) and needs_norm(group):
                if norm is None:
                    norm = status.norm.measure(self, status.wrapping, grad_scale)
                if skip is None and group.get("skip_nonfinite"):
                    found_inf = skip = should_skip(norm, found_inf)
                    status.skips.prepare(skip.device)

        work = self._algorithm.step(groups, self.state, grad_scale, found_inf, norm, only)
        is_dummy = work is not None and plan.complete(self, work, grad_scale, found_inf)

        status.grad_norm = norm
        if status.buffer_average is not None and is_last:
            status.buffer_average.update(self, is_dummy or found_inf)
        if skip is not None:
            status.skips.add(skip)
        return found_inf

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every gradient to None or, with `set_to_none=False`, to zero."""
        if (early_steps := self._status.early_steps) is not None:
            early_steps.before_zero_grad(set_to_none)
        if is_compiling() or is_profiling() or (not set_to_none and tracer()):
            super().zero_grad(set_to_none)
        elif set_to_none:
            _fused_optim.drop_grads(self.param_groups)
        else:
            zero_in_place(self.param_groups)

    @_torch_compat.disable_dynamo
    def state_dict(self) -> StateDict:
        """Return the state in the form that torch.optim's class saves and loads."""
        self._status.check_weights_are_live("A checkpoint written", RESUME_FROM_AVERAGE)
        with (
            self._status.checkpoint_lock,
            self.register_state_dict_post_hook(put_in_torchs_form, prepend=True),
        ):
            return super().state_dict()

    @_torch_compat.disable_dynamo
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load our checkpoint or torch.optim's. One that does not fit changes nothing."""
        self._status.check_weights_are_live("Resuming", "lose the loaded weights at its end")
        loading = Loading(self, self._status.chosen_storage)
        with (
            self._status.checkpoint_lock,
            self.register_load_state_dict_pre_hook(loading.take_arrays),
            self.register_load_state_dict_post_hook(loading.put_arrays, prepend=True),
        ):
            super().load_state_dict(state_dict)
