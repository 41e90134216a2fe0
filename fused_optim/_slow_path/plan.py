"""Completes a step in which some parameters are pending: a kernel cannot take them as they are.

All are checked before anything is written, so a refused step changes nothing.
"""

from typing import Any

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _checks, _torch_compat
from fused_optim._checks import Unusable
from fused_optim._rule import RuleOptimizer, params_of
from fused_optim._slow_path import fallback
from fused_optim._slow_path.classify import needs_torch, reason_of
from fused_optim._slow_path.staging import Staged
from fused_optim._state import average, counts
from fused_optim._state.counts import State
from fused_optim._state.spec import StateSpec, StateSpecs
from fused_optim._tensors import is_dtensor


@_torch_compat.disable_dynamo
def complete(
    optimizer: RuleOptimizer,
    work: _fused_optim.WorkList,
    grad_scale: Tensor | None,
    found_inf: Tensor | int | None,
) -> bool:
    """Returns whether the step has only created state, for a checkpoint to be loaded into."""
    with torch.no_grad():
        plan = Plan(optimizer, work)
        for slot, group_index, index, obstacle in work.pending():
            try:
                plan.add(slot, group_index, index, obstacle)
            except Unusable as cause:
                raise cause.named(
                    "Cannot update", optimizer.param_groups, group_index, index
                ) from None
        # A kernel skips a step by itself. New state and torch's code need the answer on the host.
        if (plan.new_state or plan.for_torch) and found_inf is not None and found_inf:
            return False
        only_creates_state = bool(plan.new_state) and average.is_dummy_step(optimizer)
        plan.run(grad_scale)
        if only_creates_state:
            average.restart(optimizer)
        return only_creates_state


class Plan:
    def __init__(self, optimizer: RuleOptimizer, work: _fused_optim.WorkList) -> None:
        self.optimizer = optimizer
        self.work = work
        self.specs = StateSpecs(optimizer)
        self.new_state: dict[Tensor, State] = {}
        self.staged: dict[int, Staged] = {}
        self.for_torch: dict[int, list[Tensor]] = {}
        self.copied_grads: list[Tensor] = []

    def add(self, slot: int, group_index: int, index: int, obstacle: _fused_optim.Obstacle) -> None:
        group = self.optimizer.param_groups[group_index]
        param = group["params"][index]
        grad, state = param.grad, self.optimizer.state.get(param, {})
        spec = self.specs.of(param, group)
        if not needs_torch(obstacle, param, grad, state, spec):
            self._add_for_kernel(slot, param, grad, spec, state)
            return
        fallback.warn_of_rounding(param, group, reason_of(obstacle, param, grad))
        if "step" in state and not counts.is_ready(state["step"], param.device):
            _checks.check_not_capturing(param)
        self.for_torch.setdefault(group_index, []).append(param)

    def _add_for_kernel(
        self, slot: int, param: Any, grad: Any, spec: StateSpec, state: State
    ) -> None:
        fresh = not (state and all(state.get(name) is not None for name in spec.buffers))
        ready = spec.completed(self.new_state.get(param, state), param)  # it may be listed twice
        if ready is not state:
            self.new_state[param] = ready
        if not spec.is_plain and is_dtensor(grad) and grad.placements != param.placements:
            self.copied_grads.append(grad)  # such as a partial sum
            grad = grad.redistribute(placements=param.placements)
        if self.work.fill(slot, param, grad, ready, fresh) is not None:
            self.staged[slot] = Staged(param, grad, ready, spec, fresh)

    def run(self, grad_scale: Tensor | None) -> None:
        for param, ready in self.new_state.items():
            state = self.optimizer.state.setdefault(param, {})
            state.clear()
            state.update(ready)

        self._run_kernels(grad_scale)
        if grad_scale is not None:
            for_torch = [p.grad for params in self.for_torch.values() for p in params]
            for grad in self.copied_grads + for_torch:
                grad.div_(grad_scale.to(grad.device))  # type: ignore[union-attr]
        if self.for_torch:
            fallback.step(self.optimizer, self.for_torch)

    def _run_kernels(self, grad_scale: Tensor | None) -> None:
        """In order, since parameters may share memory, and with one staged copy at a time.

        But ranks must add up their sums together, whatever each of them has had to stage.
        """
        staged, done = list(self.staged.items()), 0
        is_sharded = self.optimizer._algorithm.sums and any(
            map(is_dtensor, params_of(self.optimizer))
        )
        for batch in [staged] if is_sharded else [[one] for one in staged]:
            begin, end = (0, len(self.work)) if is_sharded else (batch[0][0], batch[0][0] + 1)
            self.work.run(done, begin)
            for slot, copies in batch:
                copies.copy_in(self.work, slot)
            self.work.run(begin, end)
            for slot, copies in batch:
                copies.copy_out(self.work, slot, grad_scale)
            done = end
        self.work.run(done, len(self.work))
