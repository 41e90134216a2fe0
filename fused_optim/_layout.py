"""The state that a parameter needs: which entries, in which formats, and how they start."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _checks, _codes, _state
from fused_optim._checks import Unusable
from fused_optim._options import is_changed, value_in
from fused_optim._routes import Group, why_no_kernel
from fused_optim._state import State, code_keys, holds
from fused_optim._tensors import NARROW_DTYPES, is_dtensor, local, widened

if TYPE_CHECKING:
    from fused_optim._base import FusedOptimizer


@dataclass
class Array:
    """An entry of the state that has the parameter's shape."""

    dtype: torch.dtype
    signed_codes: bool | None = None  # None unless it is held as codes
    initial: complex = 0


class Layouts:
    """Makes each layout once. It serves a single call, since groups change between calls."""

    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self.optimizer = optimizer
        self._made: dict[tuple[object, ...], Layout] = {}

    def of(self, param: Tensor, group: Group) -> "Layout":
        shard = local(param)
        codes = (
            group.get("state_dtype") is torch.int8
            and not torch.nn.parameter.is_lazy(param)
            and shard.numel() >= _fused_optim.least_coded_size
        )
        kind = (id(group), type(param), type(shard), param.dtype, param.device, param.layout, codes)
        if (layout := self._made.get(kind)) is None:
            layout = self._made[kind] = Layout(self.optimizer, param, group, codes)
        return layout


class Layout:
    """The state of each parameter in `group` that is of the same kind as `like`."""

    def __init__(self, optimizer: "FusedOptimizer", like: Tensor, group: Group, codes: bool):
        self.optimizer, self.group = optimizer, group
        has_kernel = why_no_kernel(like, group) is None
        self.is_plain = has_kernel and not is_dtensor(like)
        algorithm, dtype = optimizer._algorithm, _state.buffer_dtype(like, group)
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
            if not holds(state, name):
                raise Unusable(
                    f"its state lacks {name!r}, which {self.optimizer._torch_class.__name__} "
                    f"needs. It has {sorted(state)}: is it the state of another optimizer?"
                )
        for key in _state.COUNTS:
            if key in state:
                _checks.check_count(state[key], key)

    def check(self, state: State, param: Tensor) -> None:
        self.check_keys(state)
        if not state:
            return
        for name, array in self.arrays.items():
            if (held := state.get(name)) is not None:
                what = f"state {name!r}"
                _checks.check_beside(held, what, param)
                _checks.check_memory(held, what)
                if not self._awaits_its_format(name, held.dtype, param):
                    _checks.check_dtype(held, what, array.dtype)
            elif holds(state, name):
                _state.check_codes(state, name, param)

    def _awaits_its_format(self, name: str, dtype: torch.dtype, param: Tensor) -> bool:
        """The user may have changed state_dtype, and ZeRO puts in what it loads as it is."""
        if name in self.buffers:
            return "state_dtype" in self.group or dtype == param.dtype
        return name == "master_bits" and dtype == torch.int32

    def completed(self, state: State, param: Tensor) -> State:
        """`state` if a kernel can take it, and otherwise a copy that a kernel can take."""
        counts, arrays = self.counts, list(self.arrays)
        if state:
            counts = [key for key in counts if not _state.is_ready_count(state.get(key), param)]
            arrays = [name for name in arrays if not self._is_ready(state, name, param)]
        if not counts and not arrays:
            return state
        _checks.check_not_capturing(param)
        ready = dict(state)
        for key in counts:
            ready[key] = _state.as_count(state.get(key, 0), param, self.group)
        for name in arrays:
            values = _state.take_values(ready, name, param) if state else None
            ready |= self.stored(name, None if values is None else values.to_dense(), param)
        return ready

    def _is_ready(self, state: State, name: str, param: Tensor) -> bool:
        array = self.arrays[name]
        if array.signed_codes is None:
            held = state.get(name)
            # Torch's momentum is sparse after sparse gradients.
            return held is not None and (held.dtype, held.layout) == (array.dtype, torch.strided)
        codes = state.get(code_keys(name)[0])
        if codes is None or codes.is_signed() != array.signed_codes:
            return False
        return bool(codes.stride() == torch.empty_like(local(param), device="meta").stride())

    def stored(self, name: str, values: Tensor | None, param: Tensor) -> State:
        """The entries that hold `values`, or that start the array."""
        array = self.known[name]
        if array.signed_codes is not None:
            if values is None:
                codes = _codes.zeros(local(param), array.signed_codes)
            else:
                codes = _codes.encode(local(values), local(param), array.signed_codes)
            return dict(zip(code_keys(name), codes, strict=True))
        if values is None and array.initial == 0:
            return {name: torch.zeros_like(param, dtype=array.dtype)}
        if values is None:
            return {name: torch.full_like(param, array.initial, dtype=array.dtype)}
        # In the parameter's layout, such as channels_last, so that no step has to stage it.
        plain = self.is_plain and values.layout == torch.strided
        if plain and values.stride() != param.stride() and not is_dtensor(values):
            return {name: torch.empty_like(param, dtype=array.dtype).copy_(values)}
        return {name: values.to(param.device, array.dtype)}
