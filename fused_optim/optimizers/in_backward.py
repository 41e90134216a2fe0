"""Updates parameters while the backward pass runs, and frees their gradients at once.

The update is taken on trust, before the loop has asked for it. So each freed gradient leaves a
marker that raises an error on any use, and `step()` checks that nothing else has happened since.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from fused_optim import _options, _torch_compat
from fused_optim._distributed.wrappers import has_process_group, innermost
from fused_optim._gradients import spent, updated
from fused_optim._gradients.claims import Claim
from fused_optim._rule import params_of
from fused_optim._tensors import is_dtensor, local
from fused_optim._torch_compat import backward_pass_id
from fused_optim.optimizers.base import FusedOptimizer

_PLAIN = frozenset([bool, float, int, type(None)])

INTERRUPTED = (
    "a backward pass failed after it had updated some parameters, so a retry would update them "
    "twice. Load a checkpoint, or accept the partial step, and then call step_in_backward again"
)
UNASKED = (
    "the loop calls step() after some backward passes and not after others, but each pass has "
    "updated the weights. Run a pass that is meant for another model, or whose gradients may be "
    "thrown away, inside `with handle.paused():`"
)


def step_in_backward(
    optimizer: Optimizer, *, bucket_bytes: int = 1 << 24, keep_norms: bool = False
) -> "BackwardSteps":
    """From now on, each `backward()` takes the optimizer's step and frees the gradients.

    The loop must call `step()` or `zero_grad()` before the next pass. Gradients are held until they
    fill a bucket, so that small tensors share a kernel launch. With `keep_norms`, each gradient's
    norm is taken first, and `clip_grad_norm_` works for as long as it need not clip.
    """
    inner = innermost(optimizer)
    if not isinstance(inner, FusedOptimizer):
        raise TypeError(f"step_in_backward needs a fused_optim optimizer, not {type(inner)}")
    return BackwardSteps(inner, bucket_bytes, keep_norms)


@dataclass
class _Bucket:
    claims: dict[Claim, None] = field(default_factory=dict)
    bytes: int = 0


@dataclass
class _Step:
    """What has happened since the loop last called `step()` or `zero_grad()`."""

    passes: set[int] = field(default_factory=set)  # several, if they are nested
    buckets: dict[object, _Bucket] = field(default_factory=dict)  # one for each stream
    updated: list[Claim] = field(default_factory=list)
    settings: object = None
    is_complete: bool = False


class Handle:
    """A copy of a handle is one that has been removed."""

    _is_paused = False

    def __reduce__(self) -> Any:
        return Handle, ()

    def remove(self) -> None:
        """Go back to the ordinary loop."""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within this block, gradients only accumulate."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused


class BackwardSteps(Handle):
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: FusedOptimizer, bucket_bytes: int, keeps_norms: bool) -> None:
        self._optimizer, self._bucket_bytes, self._keeps_norms = (
            optimizer,
            bucket_bytes,
            keeps_norms,
        )
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._claims: dict[int, Claim] = {}
        self._order: list[list[int]] = []  # the ids of the parameters, when last claimed
        self._step = _Step()
        self._last_updated: list[Claim] = []
        self._loop_calls_step: bool | None = None
        self._was_interrupted = False
        self._successor: BackwardSteps | None = None
        _check_setup(optimizer)
        if (earlier := optimizer._status.early_steps) is not None:
            earlier.remove()
        try:
            self._claim_params()
        except RuntimeError:
            self.remove()
            raise
        optimizer._status.early_steps = self

    def remove(self) -> None:
        for claim in self._claims.values():
            claim.release()
        self._claims, self._step, self._was_interrupted = {}, _Step(), False
        if self._optimizer._status.early_steps is self:
            self._optimizer._status.early_steps = None

    def give_way_to(self, successor: "BackwardSteps") -> None:
        """Another optimizer takes over. This one stays informed, to refuse steps meanwhile."""
        taken = set(params_of(successor._optimizer))
        has_others = any(p.requires_grad and p not in taken for p in params_of(self._optimizer))
        if has_others and not self._loop_calls_step:  # nothing would show that they stand still
            _refuse(
                "another optimizer updates some of these parameters; call remove() on its handle"
            )
        self.remove()
        self._successor, self._optimizer._status.early_steps = successor, self

    # The loop's calls

    def has_taken_step(self) -> bool:
        if self._successor is not None and self._successor._claims:
            _refuse("another optimizer has taken over the gradients; call remove() on its handle")
        step = self._step
        gradient_was_replaced = not all(claim.is_spent for claim in step.updated)
        self._end_step(by_step=True)
        if self._was_interrupted:
            _refuse(INTERRUPTED)
        if gradient_was_replaced:
            _refuse("a gradient was dropped or replaced before step(), but after its update")
        if step.updated and step.settings != _settings_of(self._optimizer):
            _refuse(
                "a setting such as lr changed between backward() and step(), after the update. "
                "Change it before backward()"
            )
        # Gradients that were set by hand, or came later.
        if step.updated and any(p.grad is not None for p in params_of(self._optimizer)):
            self._optimizer._update(is_last=False)
        return bool(step.updated)

    @_torch_compat.disable_dynamo
    def before_zero_grad(self, set_to_none: bool) -> None:
        self._end_step(by_step=False)
        for claim in self._last_updated:
            claim.is_zeroed = not set_to_none
        if set_to_none:
            self._last_updated = []

    def _end_step(self, by_step: bool) -> None:
        step, self._step = self._step, _Step()
        if not step.updated:
            return
        for claim in step.updated:
            claim.clear()
        self._last_updated = step.updated
        if not step.is_complete:
            self._was_interrupted = True
            self._unguard(step)
        elif self._loop_calls_step is None:
            self._loop_calls_step = by_step
        elif self._loop_calls_step != by_step:
            _refuse(UNASKED)

    # Autograd's calls

    def on_gradient(self, claim: Claim) -> None:
        param = claim.param
        if self._is_paused or param.grad is None:
            return
        with self._lock:
            if backward_pass_id() not in self._step.passes:
                self._join_pass()
            # An update is ordered only after the gradients of its own stream.
            stream = torch.cuda.current_stream(param.device) if param.is_cuda else None
            bucket = self._step.buckets.get(stream) or self._step.buckets.setdefault(
                stream, _Bucket()
            )
            bucket.claims[claim] = None
            bucket.bytes += claim.bytes or param.nbytes  # a lazy parameter had no size at first
            if bucket.bytes >= self._bucket_bytes:
                del self._step.buckets[stream]
                self._update(bucket.claims, is_last=False)

    def _join_pass(self) -> None:
        if (pass_id := backward_pass_id()) in self._step.passes:
            return
        if self._step.updated and not self._step.updated[0].is_spent:
            self._end_step(by_step=False)  # the model's zero_grad() has been called
        if self._was_interrupted:
            _refuse(INTERRUPTED)
        if self._step.is_complete:
            raise RuntimeError(spent.ACCUMULATED)
        if not self._step.updated:
            _check_setup(self._optimizer)
            self._claim_params()
            self._step.settings = _settings_of(self._optimizer)
        self._step.passes.add(pass_id)
        _torch_compat.after_backward_pass(self._end_pass)

    def _end_pass(self) -> None:
        if (node := _torch_compat.running_autograd_node()) is not None:
            # A reentrant checkpoint has started this pass. The step ends with the outer one.
            def join_outer_pass(*_: object) -> None:
                hook.remove()
                with self._lock:
                    self._join_pass()

            hook = node.register_hook(join_outer_pass)
            return
        with self._lock:
            if self._step.is_complete:
                return
            self._unguard(self._step)
            # The last buckets, and any gradient that only a paused pass has produced.
            rest = [claim for claim in self._claims.values() if not claim.is_spent]
            for claim in rest:
                if claim.is_zeroed and claim.param.grad is None:
                    claim.param.grad = torch.zeros_like(claim.param, dtype=claim.param.grad_dtype)
            self._update(rest, is_last=True)
            self._step.is_complete = bool(self._step.updated)
            _torch_compat.mark_as_stepped(self._optimizer)

    @staticmethod
    def _unguard(step: _Step) -> None:
        for claim in step.updated:
            updated.unguard(claim.param)

    def _update(self, claims: Iterable[Claim], is_last: bool) -> None:
        ready = [claim for claim in claims if claim.places and claim.param.grad is not None]
        self._optimizer._update([place for claim in ready for place in claim.places], is_last)
        self._step.updated += ready
        for claim in ready:
            claim.spend(self._keeps_norms)
            if not is_last:
                updated.guard(claim.param)

    def _claim_params(self) -> None:
        """For each step, since parameters may have been added or moved."""
        claims, groups = self._claims, self._optimizer.param_groups
        order = [list(map(id, group["params"])) for group in groups]
        if order == self._order and sum(map(len, order)) == len(claims):
            return
        self._order = order
        for claim in claims.values():
            claim.places.clear()
        for group_index, group in enumerate(groups):
            for index, param in enumerate(group["params"]):
                if id(param) not in claims and Claim.is_wanted(param):
                    claims[id(param)] = Claim(param, self)
                if id(param) in claims:
                    claims[id(param)].places.append((group_index, index))


def _check_setup(optimizer: FusedOptimizer) -> None:
    step, ours = type(optimizer).step, FusedOptimizer.step
    if step is not ours and inspect.unwrap(step) is not inspect.unwrap(ours):
        _refuse(f"{type(optimizer).__name__} has a step() of its own, which would come too late")
    if any(map(_options.needs_norm, optimizer.param_groups)):
        _refuse("max_grad_norm and skip_nonfinite need every gradient before the first update")
    if not has_process_group():
        return
    for param in (p for p in params_of(optimizer) if p.requires_grad):
        if not is_dtensor(param):
            _refuse("under DDP a gradient arrives before it is reduced; fully_shard works")
        if local(param).device.type != param.device_mesh.device_type:  # type: ignore[attr-defined]
            _refuse("with CPU offload, a gradient arrives before it has left the GPU")


def _settings_of(optimizer: Optimizer) -> object:
    def comparable(value: object) -> object:
        if isinstance(value, Tensor):  # its value may be on a GPU
            return id(value), _torch_compat.version_of(value)
        return [comparable(item) for item in value] if isinstance(value, tuple | list) else value

    names = [*optimizer.defaults, *_options.DEFAULTS]
    values = [value for group in optimizer.param_groups for value in map(group.get, names)]
    return [value if type(value) in _PLAIN else comparable(value) for value in values]


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"step_in_backward cannot be right here: {reason}")
