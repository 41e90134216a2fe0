"""Checks and creates a parameter's state, by the description in csrc/bindings/state_spec.h."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import _fused_optim
from _fused_optim import Remedy, Role, Start
from fused_optim import _checks, _torch_compat
from fused_optim._checks import Unusable
from fused_optim._options import Group
from fused_optim._rule import RuleOptimizer
from fused_optim._state import codec, counts
from fused_optim._state.counts import State
from fused_optim._state.quantized import QuantizedState, decoded, is_quantized
from fused_optim._tensors import is_dtensor, local, placed_like


@dataclass
class Entry:
    role: Role
    dtype: Any  # of an array, which has the parameter's shape. None for one number
    is_in_use: bool
    starts_from_weights: bool
    first_value: Any
    is_coded: bool


class StateSpecs:
    """Makes each spec once. It serves a single call, since groups change between calls."""

    def __init__(self, optimizer: RuleOptimizer) -> None:
        self.optimizer = optimizer
        self._made: dict[tuple[object, ...], StateSpec] = {}

    def of(self, param: Tensor, group: Group) -> "StateSpec":
        shard = local(param)
        # The size matters only for 8-bit state. A lazy parameter has none yet.
        has_size = "state_dtype" in group and not torch.nn.parameter.is_lazy(param)
        size = min(shard.numel(), _fused_optim.least_coded_size) if has_size else 0
        kind = (id(group), type(param), type(shard), param.dtype, param.device, param.layout, size)
        if (spec := self._made.get(kind)) is None:
            spec = self._made[kind] = StateSpec(self.optimizer, param, group, size)
        return spec


class StateSpec:
    """The state of each parameter in `group` that is of the same kind as `like`."""

    def __init__(self, optimizer: RuleOptimizer, like: Tensor, group: Group, size: int):
        self.optimizer, self.group = optimizer, group
        algorithm, is_complex = optimizer._algorithm, like.dtype.is_complex
        obstacle = algorithm.obstacle_to(group, like, like, None)
        remedy = obstacle and obstacle.remedy
        # Without a class of torch's to fall back on, the CPU's kernel serves the other devices.
        self.runs_on_host = remedy == Remedy.FOREIGN and optimizer._torch_class is None
        self.has_kernel = self.runs_on_host or remedy not in (Remedy.FOREIGN, Remedy.TORCH)
        self.count_device = counts.CPU if self.runs_on_host else like.device
        self.is_plain = self.has_kernel and not (self.runs_on_host or is_dtensor(like))

        # Also those that are switched off, which a checkpoint may still hold.
        self.entries: dict[str, Entry] = {}
        size = 0 if self.runs_on_host else size  # codes need a kernel on their own device
        described = algorithm.describe_state(group, like.dtype.to_real(), is_complex, size)
        for key, role, dtype, is_in_use, start, value, setting in described:
            if role == Role.BUFFER and not self.has_kernel:
                dtype = like.dtype
            elif is_complex and role in (Role.BUFFER, Role.AVERAGE):
                dtype = dtype.to_complex()
            if setting is not None:
                value = float((optimizer.defaults if start == Start.DEFAULT else group)[setting])
            is_coded = role == Role.BUFFER and dtype in (torch.int8, torch.uint8)
            self.entries[key] = Entry(
                role, dtype, is_in_use, start == Start.WEIGHTS, value, is_coded
            )

        in_use = {key: entry for key, entry in self.entries.items() if entry.is_in_use}
        self.in_use = list(in_use)
        self.numbers = [key for key, entry in self.entries.items() if entry.dtype is None]
        self.arrays = [key for key in in_use if key not in self.numbers]
        self.buffers = [key for key in self.arrays if in_use[key].role == Role.BUFFER]
        self._required = [name for name, switch in algorithm.buffers.items() if switch is None]
        self._required += ["step"] * algorithm.counts + algorithm.scalars

    def check_keys(self, state: object) -> None:
        if not isinstance(state, dict):
            raise Unusable(f"its state must be a dict, not {type(state).__name__}")
        if not state:
            return
        for key in self._required:
            if state.get(key) is None:
                raise Unusable(
                    f"its state lacks {key!r}, which {self.optimizer._rule_name()} needs. "
                    f"It has {sorted(state)}: is it the state of another optimizer?"
                )
        for key in filter(state.__contains__, self.numbers):
            counts.check(state[key], key)

    def check_can_be_saved(self, param: Tensor) -> None:
        if len(self.arrays) > len(self.buffers) and _torch_compat.is_flattened_by_fsdp1(param):
            raise Unusable(
                "FullyShardedDataParallel cannot gather master bits or an average into a "
                "checkpoint. Use fully_shard, or leave out master_weights and ema_decay"
            )

    def check(self, state: State, param: Any) -> None:
        self.check_keys(state)
        self.check_can_be_saved(param)
        if not state:
            return
        for key in self.arrays:
            if (held := state.get(key)) is None:
                continue
            what = f"state {key!r}"
            _checks.check_beside(held, what, param)
            _checks.check_memory(held, what)
            if self.has_kernel and is_dtensor(param):
                if held.placements != param.placements:
                    raise Unusable(f"{what} is not sharded as the parameter is")
                _checks.check_shape(local(held), what, local(param))
            if is_quantized(held):
                local(held).whole.check(what)  # type: ignore[attr-defined]
            elif not self._awaits_its_format(key, held.dtype, param):
                _checks.check_dtype(held, what, self.entries[key].dtype)

    def _awaits_its_format(self, key: str, dtype: torch.dtype, param: Tensor) -> bool:
        """The user may have changed state_dtype, and ZeRO puts in what it loads as it is."""
        if key in self.buffers:
            return "state_dtype" in self.group or dtype == param.dtype
        return key == "master_bits" and dtype == torch.int32

    def completed(self, state: State, param: Tensor) -> State:
        """`state` if a kernel can take it, and otherwise a copy that a kernel can take."""
        keys = self.in_use
        if state and not (keys := [k for k in keys if not self._is_ready(state.get(k), k, param)]):
            return state
        if keys:
            _checks.check_not_capturing(param)
        ready = {**state, **{key: self.stored(key, state.get(key), param) for key in keys}}
        # With its old count, a new average would keep most of the zeros that it starts from.
        if "ema" in keys and "ema_step" in state and state.get("ema") is None:
            ready["ema_step"] = torch.zeros_like(ready["ema_step"])
        return ready if keys else state

    def _is_ready(self, held: Any, key: str, param: Tensor) -> bool:
        entry = self.entries[key]
        if held is None:
            return False
        if entry.dtype is None:
            return counts.is_ready(held, self.count_device)
        if not entry.is_coded:
            # Torch's momentum is sparse after sparse gradients.
            is_right = (held.dtype, held.layout) == (entry.dtype, torch.strided)
            return is_right and not is_quantized(held)
        shard = local(held)
        if not isinstance(shard, QuantizedState) or shard.codes.dtype != entry.dtype:
            return False
        return shard.codes.stride() == torch.empty_like(local(param), device="meta").stride()

    def stored(self, key: str, values: Any, param: Tensor) -> Tensor:
        """The entry that holds `values`, or its first value if that is None."""
        entry = self.entries[key]
        if entry.dtype is None:
            number = entry.first_value if values is None else values
            return counts.as_tensor(number, self.count_device, self.group).to(self.count_device)
        if values is not None:
            values = values if type(values) is Tensor else decoded(values)
            if values.is_sparse and self.has_kernel:
                values = values.to_dense()
        elif entry.starts_from_weights:
            values = param.detach().clone()
        elif entry.first_value != 0:
            first = entry.first_value * (1 + 1j) if param.is_complex() else entry.first_value
            values = torch.full_like(
                param, first, dtype=torch.float32 if entry.is_coded else entry.dtype
            )
        elif not entry.is_coded:
            return torch.zeros_like(param, dtype=entry.dtype)
        if entry.is_coded:
            codes, scales = codec.zeros(local(param), entry.dtype)
            if values is not None:
                codec.encode(local(values), codes, scales)
            return placed_like(param, QuantizedState(codes, scales))
        # In the parameter's layout, such as channels_last, so that no step has to stage it.
        if self.is_plain and values.stride() != param.stride() and not is_dtensor(values):
            return torch.empty_like(param, dtype=entry.dtype).copy_(values)
        moved: Tensor = values.to(param.device, entry.dtype)
        return moved

    def allocate(self, param: Tensor) -> None:
        """Completes the state ahead of a step.

        Part of it would not do: torch.distributed.checkpoint loads only the keys that it finds.
        """
        state = self.optimizer.state.get(param, {})
        self.check(state, param)
        self.optimizer.state[param] = self.completed(state, param)
