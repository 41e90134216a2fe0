"""Completes a step whose work list has gaps: parameters that a kernel cannot take as they are.

Every gap is checked before anything is written, so a refused step changes nothing.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

import _fused_optim
from fused_optim import _checks, _fallback, _state
from fused_optim._checks import Unusable
from fused_optim._layout import Layout, Layouts
from fused_optim._staging import Staged
from fused_optim._state import State
from fused_optim._tensors import local
from fused_optim._vetting import vet

if TYPE_CHECKING:
    from fused_optim._base import FusedOptimizer


@_disable_dynamo
def complete(
    optimizer: "FusedOptimizer",
    work: _fused_optim.WorkList,
    grad_scale: Tensor | None,
    found_inf: Tensor | int | None,
) -> None:
    with torch.no_grad():
        plan = Plan(optimizer, work)
        for slot, group_index, index in work.gaps():
            try:
                plan.add(slot, group_index, index)
            except Unusable as cause:
                raise cause.named(
                    "Cannot update", optimizer.param_groups, group_index, index
                ) from None
        # A kernel skips a step by itself. New state and torch's code need the answer on the host.
        if (plan.new_state or plan.for_torch) and found_inf is not None and found_inf:
            return
        plan.run(grad_scale)


class Plan:
    def __init__(self, optimizer: "FusedOptimizer", work: _fused_optim.WorkList) -> None:
        self.optimizer = optimizer
        self.work = work
        self.layouts = Layouts(optimizer)
        self.new_state: dict[Tensor, State] = {}
        self.staged: dict[int, Staged] = {}
        self.for_torch: dict[int, list[Tensor]] = {}
        self.wrappers: list[Tensor] = []
        self.copied_grads: list[Tensor] = []

    def add(self, slot: int, group_index: int, index: int) -> None:
        group = self.optimizer.param_groups[group_index]
        param = group["params"][index]
        state = self.optimizer.state.get(param, {})
        layout = self.layouts.of(param, group)
        if (reason := vet(param, state, layout)) is None:
            self._add_for_kernel(slot, param, layout, state)
        else:
            _fallback.warn_of_rounding(param, group, reason)
            if "step" in state and not _state.is_ready_count(state["step"], param):
                _checks.check_not_capturing(param)
            self.for_torch.setdefault(group_index, []).append(param)

    def _add_for_kernel(self, slot: int, param: Any, layout: Layout, state: State) -> None:
        fresh = not (state and all(_state.holds(state, name) for name in layout.buffers))
        ready = layout.completed(self.new_state.get(param, state), param)  # it may be listed twice
        if ready is not state:
            self.new_state[param] = ready
        grad = param.grad
        if not layout.is_plain:
            param, grad, ready = self._shards(param, layout, ready)
        if not self.work.fill(slot, param, grad, ready, fresh):
            arrays = {name: ready[name] for name in layout.arrays if name in ready}
            others = {key: value for key, value in ready.items() if key not in arrays}
            every_row = bool(layout.group.get("momentum")) or "ema" in arrays
            self.staged[slot] = Staged(param, grad, arrays, others, fresh, every_row)

    def _shards(self, param: Any, layout: Layout, state: State) -> tuple[Tensor, Tensor, State]:
        """This rank's part of a DTensor, of its gradient and of its state."""
        self.wrappers.append(param)
        shards = dict(state)
        for name in filter(state.__contains__, layout.arrays):
            if state[name].placements != param.placements:
                raise Unusable(f"state {name!r} is not sharded as the parameter is")
            shards[name] = local(state[name])
            _checks.check_shape(shards[name], f"state {name!r}", local(param))
        grad = param.grad
        if grad.placements != param.placements:  # such as a partial sum
            self.copied_grads.append(grad)
            grad = grad.redistribute(placements=param.placements)
        return local(param), local(grad), shards

    def run(self, grad_scale: Tensor | None) -> None:
        for param, ready in self.new_state.items():
            state = self.optimizer.state.setdefault(param, {})
            state.clear()
            state.update(ready)

        # In order, since parameters may share memory, and one staged copy at a time.
        done = 0
        for slot, staged in self.staged.items():
            self.work.run(done, slot)
            staged.run(self.work, slot, grad_scale)
            done = slot + 1
        self.work.run(done, len(self.work))
        torch.autograd.graph.increment_version(self.wrappers)

        if grad_scale is not None:
            for_torch = [p.grad for params in self.for_torch.values() for p in params]
            for grad in self.copied_grads + for_torch:
                grad.div_(grad_scale.to(grad.device))  # type: ignore[union-attr]
        if self.for_torch:
            _fallback.step(self.optimizer, self.for_torch)
