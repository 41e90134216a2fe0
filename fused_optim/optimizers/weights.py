"""The methods that give a model the other weights that an optimizer holds: averaged and float32."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fused_optim._distributed import wrappers
from fused_optim._rule import RuleOptimizer, params_of
from fused_optim._state import average, master
from fused_optim._state.buffer_average import BufferAverage, persistent_buffers
from fused_optim._tensors import is_dtensor, local, placed_like, widened
from fused_optim.optimizers.status import Status


class OtherWeights(RuleOptimizer):
    _status: Status

    def average_buffers(self, model: nn.Module) -> None:
        """From now on, each step also averages the model's floating-point buffers."""
        average.check_is_on(self, "average_buffers")
        self._status.buffer_average = BufferAverage(model)
        self._status.buffer_average.allocate(self)

    @contextlib.contextmanager
    def ema_weights(self, model: nn.Module | None = None) -> Iterator[None]:
        """Within this block the parameters hold their averages. Afterwards they are as before.

        So are the buffers of `model`, which is needed under FSDP2.
        """
        averages, status = self._averages("ema_weights", model), self._status
        if model is None and any(map(is_dtensor, averages)):
            raise RuntimeError(
                "Sharded parameters need ema_weights(model): FSDP2 computes with gathered copies, "
                "which have to be dropped"
            )
        buffers = (
            {place: getattr(*place) for place in persistent_buffers(model)}
            if model is not None
            else {}
        )
        with torch.no_grad():
            live = [(tensor, tensor.clone()) for tensor in [*averages, *buffers.values()]]
        was_in = status.average_is_in

        def restore() -> None:
            for (module, name), buffer in buffers.items():
                setattr(module, name, buffer)
            _assign(live, model)
            status.average_is_in = was_in

        try:
            status.average_is_in = True
            _assign(averages.items(), model)
            yield
        finally:
            _despite_interrupts(restore)

    def ema_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the averages, in the model's dtypes."""
        averages = self._averages("ema_state_dict", model)

        def averaged(tensor: Tensor) -> Tensor:
            return torch.empty_like(tensor).copy_(averages.get(tensor, tensor))

        return _converted_state_dict(model, averaged, averages)

    def master_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` in float32, with the master bits joined to the weights."""
        params = self._params_with_master_bits("master_state_dict", model)
        masters = {param: master.joined(self, param) for param in params}
        masters = self._status.wrapping.with_other_ranks(masters)

        def in_float32(tensor: Tensor) -> Tensor:
            return (
                masters[tensor]
                if tensor in masters
                else tensor.to(widened(tensor.dtype), copy=True)
            )

        return _converted_state_dict(model, in_float32, masters)

    def load_master_state_dict(self, model: nn.Module, state_dict: Mapping[str, Any]) -> None:
        """Load float32 weights into a bfloat16 model, and their lower halves as master bits."""
        params = set(self._params_with_master_bits("load_master_state_dict", model))
        if not self.state and any(g.get("dampening") and g["momentum"] for g in self.param_groups):
            raise RuntimeError(
                "load_master_state_dict() creates the momentum, and with dampening SGD's first "
                "step would then differ. Call it after the first step, or leave out dampening."
            )
        model.load_state_dict(state_dict)
        entries = _entries(model, params).items()
        exact = {t: state_dict[key] for key, t in entries if isinstance(t, Tensor) and t in params}
        master.split_into(self, exact)
        _drop_copies(model)
        if self._status.buffer_average is not None:
            self._status.buffer_average.allocate(self)

    def _averages(self, caller: str, model: nn.Module | None) -> dict[Tensor, Tensor]:
        self._check_holds_the_weights(caller, model)
        average.check_is_on(self, caller)
        averages = self._status.wrapping.with_other_ranks(average.of_params(self))
        if (buffers := self._status.buffer_average) is not None:
            for buffer, shard in buffers.of_buffers(self).items():
                averages[buffer] = placed_like(buffer, shard.to(local(buffer).device))
        return averages

    def _params_with_master_bits(self, caller: str, model: nn.Module) -> list[Tensor]:
        self._status.check_weights_are_live(f"{caller}()", "take the average for the weights")
        self._check_holds_the_weights(caller, model)
        return master.params_with_master_bits(self, caller)

    def _check_holds_the_weights(self, caller: str, model: nn.Module | None) -> None:
        params, wrapping = params_of(self), self._status.wrapping
        if wrapping.are_copies([*params, *self.state]):
            raise RuntimeError(
                f"{caller}() cannot reach the model: a wrapper such as DeepSpeed has given the "
                "optimizer copies of the parameters. Use FSDP2, or the wrapper's own export."
            )
        if model is None:
            return
        if not isinstance(model, nn.Module):
            raise TypeError(f"{caller}() needs a torch.nn.Module, not {type(model).__name__}")
        wrappers.reshard(model)
        if params and set(params).isdisjoint(model.parameters()):
            raise ValueError(f"{caller}() got a model with none of this optimizer's parameters")


def _entries(model: nn.Module, needed: Any) -> dict[str, Any]:
    """The model's state dict, with the very tensors that the model holds."""
    entries = model.state_dict(keep_vars=True)
    found = {value for value in entries.values() if isinstance(value, Tensor)}
    for name, param in model.named_parameters():
        if param in needed and param not in found:
            raise RuntimeError(
                f"The model's state_dict() leaves out or converts parameter {name!r}, so its place "
                "there is unknown. Pass the module inside the wrapper that does so."
            )
    return entries


@torch.no_grad()
def _converted_state_dict(
    model: nn.Module, convert: Callable[[Tensor], Tensor], needed: Any
) -> dict[str, Any]:
    entries = _entries(model, needed)
    copies: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for key, value in entries.items():
        if isinstance(value, Tensor):
            if value not in copies:
                copies[value] = convert(value)
            entries[key] = copies[value]
    return entries


@torch.no_grad()
def _assign(values: Iterable[tuple[Tensor, Tensor]], model: nn.Module | None) -> None:
    # Not _foreach_copy_, which refuses lazy conjugates and would race on shared memory.
    for tensor, value in values:
        tensor.copy_(value)
    _drop_copies(model)


def _drop_copies(model: nn.Module | None) -> None:
    """Neither autocast nor FSDP2 notices that a weight has changed."""
    torch.clear_autocast_cache()
    if model is not None:
        wrappers.reshard(model)


def _despite_interrupts(action: Callable[[], None]) -> None:
    """Runs `action` to its end, starting again if need be, and lets an interrupt through then."""
    try:
        action()
    except (KeyboardInterrupt, SystemExit):
        _despite_interrupts(action)
        raise
