"""8-bit state as a tensor, so that other code can read and write it under torch's keys."""

from typing import Any

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _checks, _torch_compat
from fused_optim._checks import Unusable
from fused_optim._state import codec
from fused_optim._tensors import local, placed_like

aten = torch.ops.aten


class _Decoded(Tensor):
    """A bfloat16 tensor without memory. An operation decodes it, and encodes what it wrote."""

    __torch_function__ = _torch_compat.no_torch_function

    @property
    def whole(self) -> "QuantizedState":
        raise NotImplementedError

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.device) != (self.shape, self.device):
            raise RuntimeError(
                "The data of 8-bit state cannot get another shape or device. "
                "Assign the new tensor to its key in optimizer.state instead."
            )
        self.copy_(values)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.clone()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, QuantizedState):
            device = kwargs.get("device") or first.device
            has_codec = device.type in ("cpu", "cuda")
            is_move = (
                device != first.device and has_codec and kwargs.get("dtype") in (None, first.dtype)
            )
            if operator is aten._to_copy.default and is_move:
                return QuantizedState(first.codes.to(device), first.scales.to(device))
        if operator.is_view and isinstance(first, _Decoded) and operator is not aten.view.dtype:
            outline = torch.empty_like(first.whole.codes, device="meta")
            views = operator(_part(outline, first), *args[1:], **kwargs)
            return _torch_compat.map_tensors(Tensor, first.whole.view_like, views)
        return _run_on_values(operator, args, kwargs)


class QuantizedState(_Decoded):
    """One byte for each element, in `codes`, and one int16 for each block of them, in `scales`."""

    codes: Tensor
    scales: Tensor

    def __new__(cls, codes: Tensor, scales: Tensor) -> Any:
        outline = torch.empty_like(codes, device="meta")
        state = _torch_compat.without_storage(
            cls, outline, torch.bfloat16, codes.device, codes.nbytes + scales.nbytes
        )
        state.codes, state.scales = codes, scales
        return state

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        pass

    @property
    def whole(self) -> "QuantizedState":
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.codes.nbytes + self.scales.nbytes

    def view_like(self, outline: Tensor) -> Tensor:
        is_whole = (outline.shape, outline.stride()) == (self.shape, self.stride())
        return QuantizedState(self.codes, self.scales) if is_whole else _View(self, outline)

    def decoded(self) -> Tensor:
        try:
            self.check("8-bit state")
        except Unusable as cause:
            raise RuntimeError(f"Cannot decode: {cause}") from None
        return codec.decode(self.codes, self.scales)

    def store(self, values: Tensor) -> None:
        """In place, so that a captured CUDA graph sees the new values."""
        codec.encode(values, self.codes, self.scales)

    def check(self, what: str) -> None:
        codes, scales, blocks = self.codes, self.scales, codec.blocks_in(self)
        _checks.check_beside(codes, f"the codes of {what}", self)
        _checks.check_memory(codes, f"the codes of {what}")
        if codes.element_size() != 1 or not _fused_optim.lines_up(codes, codes):
            raise Unusable(f"the codes of {what} must be a dense 8-bit tensor")
        found = isinstance(scales, Tensor) and (scales.shape, scales.dtype, scales.device)
        if found != ((blocks,), torch.int16, codes.device) or not scales.is_contiguous():
            raise Unusable(f"the scales of {what} must be {blocks} int16 beside the codes")
        _checks.check_memory(scales, f"the scales of {what}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return QuantizedState, (self.codes, self.scales)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return QuantizedState(self.codes.clone(), self.scales.clone())

    # Torch's protocol for finding the tensors inside a subclass.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Tensor:
        return QuantizedState(inner["codes"], inner["scales"])


class _View(_Decoded):
    """Its shape, strides and offset say which part of the whole it is."""

    _whole: QuantizedState

    def __new__(cls, whole: QuantizedState, outline: Tensor) -> Any:
        view = _torch_compat.without_storage(cls, outline, whole.dtype, whole.device)
        view._whole = whole
        return view

    def __init__(self, whole: QuantizedState, outline: Tensor) -> None:
        pass

    @property
    def whole(self) -> QuantizedState:
        return self._whole


def _part(values: Tensor, view: Tensor) -> Tensor:
    return values.as_strided(view.shape, view.stride(), view.storage_offset())


def _run_on_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    decoded: dict[Tensor, Tensor] = {}  # by the codes, which views of one buffer share
    stands_for: dict[Tensor, Tensor] = {}

    def values_of(tensor: _Decoded) -> Tensor:
        whole = tensor.whole
        if whole.codes not in decoded:
            decoded[whole.codes] = whole.decoded()
        part = _part(decoded[whole.codes], tensor)
        stands_for[part] = tensor
        return part

    if torch.Tag.inplace_view in operator.tags:
        raise RuntimeError(f"{operator} cannot change the shape of 8-bit state in place")
    plain_args, plain_kwargs = _torch_compat.map_tensors(_Decoded, values_of, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    written = _torch_compat.written_arguments(operator, args, kwargs)
    _torch_compat.map_tensors(_Decoded, lambda t: t.whole.store(decoded[t.whole.codes]), written)
    return _torch_compat.map_tensors(Tensor, lambda tensor: stands_for.get(tensor, tensor), result)


def is_quantized(value: Any) -> bool:
    return type(value) is not Tensor and isinstance(local(value), _Decoded)


def decoded(value: Tensor) -> Tensor:
    """`value` as an ordinary tensor, or as a DTensor of one."""
    if not is_quantized(value):
        return value
    shard = local(value)
    return placed_like(value, shard.decoded() if type(shard) is QuantizedState else shard.clone())
