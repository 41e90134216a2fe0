"""Saving and loading, as hooks that run innermost around torch's own methods."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from fused_optim import _checks, _fallback, _options, _state
from fused_optim._checks import Unusable
from fused_optim._layout import Layout, Layouts
from fused_optim._routes import Group, why_no_kernel
from fused_optim._state import State

if TYPE_CHECKING:
    from fused_optim._base import FusedOptimizer


def put_in_torchs_form(optimizer: Any, checkpoint: StateDict) -> None:
    states = checkpoint["state"]
    torchs_keys = {"step", *optimizer._algorithm.buffers}
    for group_index, saved in enumerate(checkpoint["param_groups"]):
        plain = saved.get("state_dtype") is not torch.int8
        for index, key in enumerate(saved["params"]):
            if not isinstance(state := states.get(key), dict):
                continue
            if not (plain and state.keys() <= torchs_keys and not _is_on_gpu(state.get("step"))):
                states[key] = _exported(state, optimizer, group_index, index)


def _is_on_gpu(count: object) -> bool:
    return getattr(count, "is_cuda", False)


def _exported(live: State, optimizer: Any, group_index: int, index: int) -> State:
    group = optimizer.param_groups[group_index]
    param, state = group["params"][index], dict(live)
    # Decoded, 8-bit state shards as its parameter does, and torch's class can resume from it.
    for name in optimizer._algorithm.buffers:
        if _state.code_keys(name)[0] in state:
            try:
                _state.check_codes(state, name, param)
            except Unusable as cause:
                raise cause.named(
                    "Cannot save", optimizer.param_groups, group_index, index
                ) from None
            state[name] = _state.take_values(state, name, param)
    if "master_bits" in state:  # neither gloo nor NCCL can gather int16
        state["master_bits"] = state["master_bits"].int()
    if not (group.get("capturable") or group.get("fused")):
        for name in _state.COUNTS:
            if _is_on_gpu(state.get(name)):
                state[name] = state[name].cpu()
    if group.get("state_dtype") is torch.int8:
        # Only some ranks may have had codes, and all must gather the entries in one order.
        return dict(sorted(state.items()))
    return state if any(value is not live.get(key) for key, value in state.items()) else live


class Loading:
    """Checks a checkpoint, and carries its buffers past torch's cast to the parameter's dtype."""

    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self.optimizer = optimizer
        self.buffers: dict[Tensor, State] = {}

    def take_buffers(self, _: Optimizer, checkpoint: StateDict) -> StateDict:
        groups, saved_groups = self.optimizer.param_groups, checkpoint["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in saved_groups]:
            return checkpoint  # torch refuses it
        saved_groups = [
            {name: group[name] for name in _options.DEFAULTS if name in group} | saved
            for group, saved in zip(groups, saved_groups, strict=True)
        ]
        repaired = self._repaired(saved_groups)

        states, layouts = dict(checkpoint["state"]), Layouts(self.optimizer)
        for group_index, saved in enumerate(saved_groups):
            params, group = groups[group_index]["params"], repaired[group_index]
            for index, (param, key) in enumerate(zip(params, saved["params"], strict=True)):
                layout = layouts.of(param, group)
                try:
                    rest = self._take(checkpoint["state"].get(key, {}), param, layout)
                except Unusable as cause:
                    raise cause.named(
                        "The checkpoint does not fit", groups, group_index, index, ValueError
                    ) from None
                if rest:
                    states[key] = rest
                else:
                    states.pop(key, None)
        return {**checkpoint, "state": states, "param_groups": saved_groups}

    def put_buffers(self, _: Optimizer) -> None:
        loaded = self.optimizer.state
        # In the order of the parameters, which a step looks up fastest.
        ordered: defaultdict[Tensor, State] = defaultdict(dict)
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                if state := loaded.pop(param, {}) | self.buffers.pop(param, {}):
                    ordered[param] = state
                    if "step" in state and param.is_cuda and why_no_kernel(param, group) is None:
                        state["step"] = _state.as_count(state["step"], param, group)
        ordered.update(loaded)
        self.optimizer.state = ordered

    def _repaired(self, saved_groups: list[Group]) -> list[Group]:
        repaired = [{**group, "params": []} for group in saved_groups]
        # This adds the settings that the checkpoints of an old torch lack.
        _fallback.stand_in(self.optimizer, repaired).__setstate__({"state": {}})
        for index, group in enumerate(repaired):
            for name in self.optimizer._algorithm.required_settings():
                if name not in group:
                    raise ValueError(
                        f"Group {index} of the checkpoint lacks {name!r}, which "
                        f"{self.optimizer._torch_class.__name__} needs: "
                        "is it the checkpoint of another optimizer?"
                    )
            _options.check(group)
        return repaired

    def _take(self, state: State, param: Tensor, layout: Layout) -> State:
        """Keeps the entries that are ours, made ready for `param`, and returns the others."""
        layout.check_keys(state)
        rest, kept = dict(state), self.buffers.setdefault(param, {})
        for name in layout.known:
            if (values := rest.pop(name, None)) is None:
                continue
            if not torch.nn.parameter.is_lazy(param):
                _checks.check_shape(values, f"state {name!r}", param)
            # Master bits that have been through torch's own class have been cast, and so are lost.
            if not (name == "master_bits" and values.is_floating_point()):
                kept |= layout.stored(name, values, param)
        if "ema_step" in rest:
            kept["ema_step"] = _state.as_count(rest.pop("ema_step"), param, layout.group)
        return rest
