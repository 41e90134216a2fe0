"""Updates parameters while the backward pass runs, and frees their gradients at once."""

import contextlib
import gc
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from fused_optim import _options
from fused_optim._base import FusedOptimizer
from fused_optim._callers import calling_modules
from fused_optim._tensors import is_dtensor, local

Place = tuple[int, int]  # the group, and the index in it


def step_in_backward(optimizer: Optimizer, *, bucket_bytes: int = 1 << 24) -> "BackwardSteps":
    """From now on, each `backward()` takes the optimizer's step and leaves no gradient behind.

    Gradients are held until they fill a bucket, so that small tensors share a kernel launch.
    The loop's own `step()` and `zero_grad()` find nothing to do, and can stay.
    """
    if not isinstance(optimizer, FusedOptimizer):
        raise TypeError(f"step_in_backward needs a fused_optim optimizer, not {type(optimizer)}")
    return BackwardSteps(optimizer, bucket_bytes)


@dataclass
class _Bucket:
    params: list[Tensor] = field(default_factory=list)
    bytes: int = 0


class BackwardSteps:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: FusedOptimizer, bucket_bytes: int) -> None:
        self._optimizer, self._bucket_bytes = optimizer, bucket_bytes
        self._paused = False
        self._scalers = _ScalerWatch()
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._pass_id = -1
        self._places: dict[int, list[Place]] = {}
        self._buckets: dict[object, _Bucket] = {}
        self._check()
        params = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        self._hooks = [param.register_post_accumulate_grad_hook(self._arrive) for param in params]

    def remove(self) -> None:
        """Go back to the ordinary loop."""
        for hook in self._hooks:
            hook.remove()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within this block, gradients only accumulate."""
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    def _check(self) -> None:
        groups = self._optimizer.param_groups
        if any(map(_options.needs_norm, groups)):
            _refuse("max_grad_norm and skip_nonfinite need every gradient before the first update")
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        for param in (p for group in groups for p in group["params"] if p.requires_grad):
            if not is_dtensor(param):
                _refuse("under DDP a gradient arrives before it is reduced; fully_shard works")
            if local(param).device.type != param.device_mesh.device_type:
                _refuse("with CPU offload, a gradient arrives before it has left the GPU")

    def _arrive(self, param: Tensor) -> None:
        if self._paused or param.grad is None:
            return
        with self._lock:
            if self._pass_id != (pass_id := torch._C._current_graph_task_id()):
                self._begin_pass()
                self._pass_id = pass_id
            # An update is ordered only after the gradients of its own stream.
            stream = torch.cuda.current_stream(param.device) if param.is_cuda else None
            bucket = self._buckets.setdefault(stream, _Bucket())
            bucket.params.append(param)
            bucket.bytes += local(param).nbytes
            if bucket.bytes >= self._bucket_bytes:
                del self._buckets[stream]
                self._optimizer._update([at for p in bucket.params for at in self._places[id(p)]])
                for updated in bucket.params:
                    updated.grad = None

    def _begin_pass(self) -> None:
        self._check()
        if self._scalers.any_in_use():
            _refuse("a GradScaler is in use, which must see every gradient before any update")
        # A pass that an autograd Function has started, as reentrant checkpointing does.
        # `callers` is an iterator, so the second search goes on outwards from the first find.
        callers = calling_modules()
        if "torch.autograd.graph" in callers and "torch.autograd.function" in callers:
            _refuse("a nested backward pass may bring part of a gradient; pass use_reentrant=False")
        self._buckets, self._places = {}, defaultdict(list)
        for group_index, group in enumerate(self._optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                self._places[id(param)].append((group_index, index))
        torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        self._buckets = {}
        # The last buckets, and any gradient that only a paused pass produced.
        self._optimizer._update()
        self._optimizer.zero_grad()
        vars(self._optimizer)["_opt_called"] = True  # schedulers look for it


class _ScalerWatch:
    """A GradScaler first meets the optimizer after backward(), when scaled steps would be done."""

    def __init__(self) -> None:
        self._found: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()
        self._census: list[int] = []

    def any_in_use(self) -> bool:
        kinds = [torch.amp.GradScaler]
        for kind in kinds:
            kinds += kind.__subclasses__()
        # The search is slow. Each instance refers to its class, so the counts show a new one.
        if self._census != self._count(kinds):
            self._found.update(found for found in gc.get_referrers(*kinds) if type(found) in kinds)
            self._census = self._count(kinds)
        if self._any_has_scaled():
            gc.collect()  # it may be one that only a reference cycle keeps alive
        return self._any_has_scaled()

    def _any_has_scaled(self) -> bool:
        return any(getattr(scaler, "_scale", None) is not None for scaler in self._found)

    def _count(self, kinds: list[type[torch.amp.GradScaler]]) -> list[int]:
        return [len(self._found), *map(sys.getrefcount, kinds)]


def _refuse(reason: str) -> None:
    raise RuntimeError(f"step_in_backward cannot be right here: {reason}")
