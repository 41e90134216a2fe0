"""The state that a parameter needs: which entries, in which formats, and how they start."""

from dataclasses import dataclass

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _checks, _torch_compat
from fused_optim._checks import Unusable
from fused_optim._options import Group, is_changed, state_dtype_in, value_in
from fused_optim._rule import RuleOptimizer
from fused_optim._state import codec, counts
from fused_optim._state.counts import State
from fused_optim._state.quantized import QuantizedState, decoded, is_quantized
from fused_optim._support import why_no_kernel
from fused_optim._tensors import HALF_DTYPES, NARROW_DTYPES, is_dtensor, local, placed_like, widened


@dataclass
class Array:
    """An entry of the state that has the parameter's shape."""

    dtype: torch.dtype
    signed_codes: bool | None = None  # None unless it is held as codes
    initial: complex = 0


def buffer_dtype(param: Tensor, group: Group) -> torch.dtype:
    """That of a buffer which is not held as codes, and of every buffer in a checkpoint."""
    wanted = state_dtype_in(group)
    half = param.dtype in HALF_DTYPES
    if (wanted is None and not half) or why_no_kernel(param, group):
        return param.dtype
    if wanted is None or param.is_complex():  # the second moment of float16 would underflow
        return widened(param.dtype)
    return torch.bfloat16 if wanted is torch.int8 else wanted


class StateSpecs:
    """Makes each spec once. It serves a single call, since groups change between calls."""

    def __init__(self, optimizer: RuleOptimizer) -> None:
        self.optimizer = optimizer
        self._made: dict[tuple[object, ...], StateSpec] = {}

    def of(self, param: Tensor, group: Group) -> "StateSpec":
        shard = local(param)
        codes = (
            "state_dtype" in group
            and state_dtype_in(group) is torch.int8
            and not torch.nn.parameter.is_lazy(param)
            and shard.numel() >= _fused_optim.least_coded_size
        )
        kind = (id(group), type(param), type(shard), param.dtype, param.device, param.layout, codes)
        if (spec := self._made.get(kind)) is None:
            spec = self._made[kind] = StateSpec(self.optimizer, param, group, codes)
        return spec


class StateSpec:
    """The state of each parameter in `group` that is of the same kind as `like`."""

    def __init__(self, optimizer: RuleOptimizer, like: Tensor, group: Group, codes: bool):
        self.optimizer, self.group = optimizer, group
        has_kernel = why_no_kernel(like, group) is None
        self.has_kernel, self.is_plain = has_kernel, has_kernel and not is_dtensor(like)
        algorithm, dtype = optimizer._algorithm, buffer_dtype(like, group)
        coded = codes and dtype == torch.bfloat16 and has_kernel
        signs = algorithm.codable_in(group) if coded else {}
        switches, initial = algorithm.buffers, optimizer._initial_state()
        fill = complex(initial, initial) if like.is_complex() else initial
        self.buffers = [name for name, on in switches.items() if on is None or group[on]]
        self._required = [name for name, on in switches.items() if on is None]
        self._required += ["step"] * algorithm.counts
        # `known` also has those that are switched off, which a checkpoint may still hold.
        self.known = {
            **{name: Array(dtype, signs.get(name), fill) for name in switches},
            "master_bits": Array(torch.int16),
            "ema": Array(widened(like.dtype)),
        }
        self.arrays = {name: self.known[name] for name in self.buffers}
        # Stochastic rounding needs a count even where torch keeps none.
        rounds = like.dtype in NARROW_DTYPES or (self.buffers and dtype in NARROW_DTYPES)
        self.counts = ["step"] if algorithm.counts or rounds else []
        if value_in(group, "master_weights") and like.dtype == torch.bfloat16:
            self.arrays["master_bits"] = self.known["master_bits"]
        if is_changed(group, "ema_decay"):
            self.arrays["ema"] = self.known["ema"]
            self.counts.append("ema_step")

    def check_keys(self, state: object) -> None:
        if not isinstance(state, dict):
            raise Unusable(f"its state must be a dict, not {type(state).__name__}")
        if not state:
            return
        for name in self._required:
            if state.get(name) is None:
                raise Unusable(
                    f"its state lacks {name!r}, which {self.optimizer._torch_class.__name__} "
                    f"needs. It has {sorted(state)}: is it the state of another optimizer?"
                )
        for key in counts.KEYS:
            if key in state:
                counts.check(state[key], key)

    def check_can_be_saved(self, param: Tensor) -> None:
        if len(self.arrays) > len(self.buffers) and _torch_compat.is_flattened_by_fsdp1(param):
            raise Unusable(
                "FullyShardedDataParallel cannot gather master bits or an average into a "
                "checkpoint. Use fully_shard, or leave out master_weights and ema_decay"
            )

    def check(self, state: State, param: Tensor) -> None:
        self.check_keys(state)
        self.check_can_be_saved(param)
        if not state:
            return
        for name, array in self.arrays.items():
            if (held := state.get(name)) is None:
                continue
            what = f"state {name!r}"
            _checks.check_beside(held, what, param)
            _checks.check_memory(held, what)
            if is_quantized(held):
                local(held).whole.check(what)  # type: ignore[attr-defined]
            elif not self._awaits_its_format(name, held.dtype, param):
                _checks.check_dtype(held, what, array.dtype)

    def _awaits_its_format(self, name: str, dtype: torch.dtype, param: Tensor) -> bool:
        """The user may have changed state_dtype, and ZeRO puts in what it loads as it is."""
        if name in self.buffers:
            return "state_dtype" in self.group or dtype == param.dtype
        return name == "master_bits" and dtype == torch.int32

    def completed(self, state: State, param: Tensor) -> State:
        """`state` if a kernel can take it, and otherwise a copy that a kernel can take."""
        keys, arrays = self.counts, list(self.arrays)
        if state:
            keys = [key for key in keys if not counts.is_ready(state.get(key), param)]
            arrays = [name for name in arrays if not self._is_ready(state.get(name), name, param)]
        if not keys and not arrays:
            return state
        _checks.check_not_capturing(param)
        ready, device = dict(state), param.device
        for key in keys:
            ready[key] = counts.as_tensor(state.get(key, 0), device, self.group).to(device)
        for name in arrays:
            values = state.get(name)
            ready[name] = self.stored(name, None if values is None else values.to_dense(), param)
        # With its old count, a new average would keep most of the zeros that it starts from.
        if "ema" in arrays and "ema_step" in state and state.get("ema") is None:
            ready["ema_step"] = torch.zeros_like(ready["ema_step"])
        return ready

    def _is_ready(self, held: Tensor | None, name: str, param: Tensor) -> bool:
        array = self.arrays[name]
        if held is None:
            return False
        if array.signed_codes is None:
            # Torch's momentum is sparse after sparse gradients.
            is_right = (held.dtype, held.layout) == (array.dtype, torch.strided)
            return is_right and not is_quantized(held)
        shard = local(held)
        if not isinstance(shard, QuantizedState) or shard.codes.is_signed() != array.signed_codes:
            return False
        return shard.codes.stride() == torch.empty_like(local(param), device="meta").stride()

    def stored(self, name: str, values: Tensor | None, param: Tensor) -> Tensor:
        """The entry that holds `values`, or that starts the array."""
        array = self.known[name]
        if values is not None:
            values = decoded(values)
        if array.signed_codes is not None:
            if values is None:
                codes = codec.zeros(local(param), array.signed_codes)
            else:
                codes = codec.encode(local(values), local(param), array.signed_codes)
            return placed_like(param, QuantizedState(*codes))
        if values is None and array.initial == 0:
            return torch.zeros_like(param, dtype=array.dtype)
        if values is None:
            return torch.full_like(param, array.initial, dtype=array.dtype)
        # In the parameter's layout, such as channels_last, so that no step has to stage it.
        plain = self.is_plain and values.layout == torch.strided
        if plain and values.stride() != param.stride() and not is_dtensor(values):
            return torch.empty_like(param, dtype=array.dtype).copy_(values)
        return values.to(param.device, array.dtype)

    def allocate(self, param: Tensor) -> None:
        """Completes the state ahead of a step.

        Part of it would not do: torch.distributed.checkpoint loads only the keys that it finds.
        """
        state = self.optimizer.state.get(param, {})
        self.check(state, param)
        ready = self.completed(state, param)
        if self.group.get("dampening") and "momentum_buffer" not in state:
            ready.pop("momentum_buffer", None)  # its absence marks SGD's first, undampened step
        self.optimizer.state[param] = ready
