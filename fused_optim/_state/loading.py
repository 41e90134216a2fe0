"""Loads a checkpoint, through hooks that run innermost around torch's own `load_state_dict`."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

import _fused_optim
from fused_optim import _checks, _options, _torch_compat
from fused_optim._checks import Unusable
from fused_optim._options import Group
from fused_optim._rule import RuleOptimizer
from fused_optim._state import buffer_average, counts, foreign
from fused_optim._state.counts import State
from fused_optim._state.spec import StateSpec, StateSpecs


class Loading:
    """Checks a checkpoint, and carries its arrays past torch's cast to the parameter's dtype."""

    def __init__(self, optimizer: RuleOptimizer, chosen_storage: list[dict[str, Any]]) -> None:
        self.optimizer = optimizer
        self.chosen_storage = chosen_storage
        self.preserves_dtype = _torch_compat.preserves_state_dtype()
        self.taken: dict[Tensor, State] = {}
        self.count_moves: list[tuple[State, str, torch.device]] = []

    def take_arrays(self, _: Optimizer, checkpoint: StateDict) -> StateDict:
        groups, saved_groups = self.optimizer.param_groups, checkpoint["param_groups"]
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in saved_groups]:
            return checkpoint  # torch refuses it
        states = {key: _copied(state) for key, state in checkpoint["state"].items()}
        pairs = zip(saved_groups, groups, strict=True)
        saved_groups = [foreign.group_in_torchs_form(saved, live, states) for saved, live in pairs]
        saved_groups = [self._merged(i, saved, states) for i, saved in enumerate(saved_groups)]
        repaired, specs = self._repaired(saved_groups), StateSpecs(self.optimizer)
        gpu_counts = _gpu_counts_on_the_host(states, self.optimizer._algorithm.scalars)

        for group_index, saved in enumerate(saved_groups):
            params, group = groups[group_index]["params"], repaired[group_index]
            drops_master_bits = self._chosen(group_index).get("master_weights") is False
            for index, (param, key) in enumerate(zip(params, saved["params"], strict=True)):
                state = states.setdefault(key, {})
                try:
                    for name, count in gpu_counts.get(key, {}).items():
                        counts.check(count, name)
                        state[name] = count if param.is_cpu else state[name]
                    self._take(state, param, specs.of(param, group))
                except Unusable as cause:
                    raise cause.named(
                        "The checkpoint does not fit", groups, group_index, index, ValueError
                    ) from None
                if drops_master_bits:
                    self.taken[param].pop("master_bits", None)
                if not state:
                    del states[key]
        counts.move(self.count_moves)
        return {**checkpoint, "state": states, "param_groups": saved_groups}

    def put_arrays(self, _: Optimizer) -> None:
        loaded = self.optimizer.state
        # In the order of the parameters, which a step looks up fastest.
        ordered: defaultdict[Tensor, State] = defaultdict(dict)
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                if state := loaded.pop(param, {}) | self.taken.pop(param, {}):
                    ordered[param] = state
        ordered.update(loaded)
        self.optimizer.state = ordered

    def _chosen(self, group_index: int) -> dict[str, Any]:
        is_known = group_index < len(self.chosen_storage)
        return self.chosen_storage[group_index] if is_known else {}

    def _merged(self, group_index: int, saved: Group, states: dict[Any, State]) -> Group:
        """The saved group, with the options that it lacks and the storage that the user chose."""
        live, chosen = self.optimizer.param_groups[group_index], self._chosen(group_index)
        merged = {name: live[name] for name in _options.DEFAULTS if name in live} | saved
        if dtype := _options.state_dtype_in(merged) or self._preserved_dtype(live, saved, states):
            merged["state_dtype"] = dtype
        if _options.state_dtype_in(chosen) is torch.int8:
            merged.pop("stochastic_rounding", None)  # 8 bits cannot do without
        for name, value in chosen.items():
            merged[name] = value
            if not _options.is_changed(merged, name):
                del merged[name]
        return merged

    def _preserved_dtype(
        self, live: Group, saved: Group, states: dict[Any, State]
    ) -> torch.dtype | None:
        """The `state_dtype` with which the kernels keep this group's buffers as they were saved."""
        if not self.preserves_dtype or saved.get("state_dtype") is not None:
            return None
        specs, plain = StateSpecs(self.optimizer), {**live, "state_dtype": None}
        found = {
            (buffer.dtype, specs.of(param, plain).entries[name].dtype)
            for param, key in zip(live["params"], saved["params"], strict=True)
            for name in self.optimizer._algorithm.buffers
            if isinstance(buffer := (states.get(key) or {}).get(name), Tensor)
        }
        dtypes = {dtype for dtype, _ in found}
        differs = any(dtype != default for dtype, default in found)
        return dtypes.pop() if differs and dtypes in ({torch.float32}, {torch.bfloat16}) else None

    def _repaired(self, saved_groups: list[Group]) -> list[Group]:
        repaired = [{**group, "params": []} for group in saved_groups]
        if self.optimizer._torch_class:  # it adds the settings that an old torch's checkpoints lack
            self.optimizer._as_torch_optimizer(repaired).__setstate__({"state": {}})
        for index, group in enumerate(repaired):
            for name in self.optimizer._algorithm.required_settings():
                if name not in group:
                    raise ValueError(
                        f"Group {index} of the checkpoint lacks {name!r}, which "
                        f"{self.optimizer._rule_name()} needs: "
                        "is it the checkpoint of another optimizer?"
                    )
            _fused_optim.check_options(group)
            self.optimizer._algorithm.check(group)
        return repaired

    def _take(self, state: State, param: Tensor, spec: StateSpec) -> None:
        """Takes out of `state` what torch must not cast, and makes it ready for `param`."""
        foreign.decode_in_place(state, spec.buffers)
        spec.check_keys(state)
        spec.check_can_be_saved(param)
        taken, group = self.taken.setdefault(param, {}), spec.group
        keeps_dtypes = self.preserves_dtype and "state_dtype" not in group
        has_shape = not torch.nn.parameter.is_lazy(param)
        for name, entry in spec.entries.items():
            if name not in state:
                continue
            if entry.dtype is None:
                self._take_number(name, state, param, spec)
            elif (values := state.pop(name)) is not None:
                if has_shape:
                    _checks.check_shape(values, f"state {name!r}", param)
                if keeps_dtypes and name in spec.buffers and values.dtype != entry.dtype:
                    taken[name] = values.to(param.device)
                # Master bits that have been through torch's own class have been cast, and are lost.
                elif not (name == "master_bits" and values.is_floating_point()):
                    taken[name] = spec.stored(name, values, param)
        for name in filter(state.__contains__, buffer_average.KEYS):
            taken[name] = state.pop(name).to(param.device)

    def _take_number(self, name: str, state: State, param: Tensor, spec: StateSpec) -> None:
        if not spec.has_kernel or (name == "step" and spec.count_device == counts.CPU):
            return  # torch treats it rightly
        # Torch never casts a step count, and its classes look for their scalars while they load.
        holder = state if name == "step" else self.taken[param]
        holder[name] = counts.as_tensor(state[name], counts.CPU, spec.group)
        self.count_moves.append((holder, name, spec.count_device))
        if name != "step":
            state[name] = torch.empty(0, dtype=param.dtype, device=param.device)


def _copied(state: Any) -> Any:
    return dict(state) if isinstance(state, dict) else state


def _gpu_counts_on_the_host(states: dict[Any, Any], scalars: list[str]) -> dict[Any, State]:
    if not torch.cuda.is_initialized():
        return {}
    names = [*counts.COUNTS, *scalars]
    found = {
        key: {name: state[name] for name in names if counts.is_on_gpu(state.get(name))}
        for key, state in states.items()
        if isinstance(state, dict)
    }
    counts.move((state, name, counts.CPU) for state in found.values() for name in state)
    return found
