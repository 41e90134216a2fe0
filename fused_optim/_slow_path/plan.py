"""Completes a step in which some parameters are pending: a kernel cannot take them as they are.

All are checked before anything is written, so a refused step changes nothing.
"""

from typing import Any

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _checks, _torch_compat
from fused_optim._checks import Unusable
from fused_optim._rule import RuleOptimizer
from fused_optim._slow_path import fallback
from fused_optim._slow_path.classify import why_torch_updates
from fused_optim._slow_path.staging import Staged
from fused_optim._state import average, counts
from fused_optim._state.counts import State
from fused_optim._state.quantized import is_quantized
from fused_optim._state.spec import StateSpec, StateSpecs
from fused_optim._tensors import local


@_torch_compat.disable_dynamo
def complete(
    optimizer: RuleOptimizer,
    work: _fused_optim.WorkList,
    grad_scale: Tensor | None,
    found_inf: Tensor | int | None,
) -> None:
    with torch.no_grad():
        plan = Plan(optimizer, work)
        for slot, group_index, index in work.pending():
            try:
                plan.add(slot, group_index, index)
            except Unusable as cause:
                raise cause.named(
                    "Cannot update", optimizer.param_groups, group_index, index
                ) from None
        # A kernel skips a step by itself. New state and torch's code need the answer on the host.
        if (plan.new_state or plan.for_torch) and found_inf is not None and found_inf:
            return
        only_creates_state = bool(plan.new_state) and average.is_dummy_step(optimizer)
        plan.run(grad_scale)
        if only_creates_state:
            average.restart(optimizer)


class Plan:
    def __init__(self, optimizer: RuleOptimizer, work: _fused_optim.WorkList) -> None:
        self.optimizer = optimizer
        self.work = work
        self.specs = StateSpecs(optimizer)
        self.new_state: dict[Tensor, State] = {}
        self.staged: dict[int, Staged] = {}
        self.for_torch: dict[int, list[Tensor]] = {}
        self.wrappers: list[Tensor] = []
        self.copied_grads: list[Tensor] = []

    def add(self, slot: int, group_index: int, index: int) -> None:
        group = self.optimizer.param_groups[group_index]
        param = group["params"][index]
        state = self.optimizer.state.get(param, {})
        spec = self.specs.of(param, group)
        if (reason := why_torch_updates(param, param.grad, state, spec)) is None:
            self._add_for_kernel(slot, param, spec, state)
        else:
            fallback.warn_of_rounding(param, group, reason)
            if "step" in state and not counts.is_ready(state["step"], param):
                _checks.check_not_capturing(param)
            self.for_torch.setdefault(group_index, []).append(param)

    def _add_for_kernel(self, slot: int, param: Any, spec: StateSpec, state: State) -> None:
        fresh = not (state and all(state.get(name) is not None for name in spec.buffers))
        ready = spec.completed(self.new_state.get(param, state), param)  # it may be listed twice
        if ready is not state:
            self.new_state[param] = ready
        grad = param.grad
        if not spec.is_plain:
            param, grad, ready = self._shards(param, spec, ready)
        if not self.work.fill(slot, param, grad, ready, fresh):
            arrays = {name: ready[name] for name in spec.arrays if not is_quantized(ready[name])}
            others = {key: value for key, value in ready.items() if key not in arrays}
            every_row = bool(spec.group.get("momentum")) or "ema" in arrays
            self.staged[slot] = Staged(param, grad, arrays, others, fresh, every_row)

    def _shards(self, param: Any, spec: StateSpec, state: State) -> tuple[Tensor, Tensor, State]:
        """This rank's part of a DTensor, of its gradient and of its state."""
        self.wrappers.append(param)
        shards = dict(state)
        for name in filter(state.__contains__, spec.arrays):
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
            fallback.step(self.optimizer, self.for_torch)
