"""The moving average of a model's buffers, such as the statistics of BatchNorm.

It is one flat tensor in the state of the first averaged parameter, because checkpoint tools carry
nothing but the parameters' state.
"""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fused_optim import _torch_compat
from fused_optim._options import Group
from fused_optim._state import average
from fused_optim._state.counts import State
from fused_optim._tensors import is_capturing, local, widened

VALUES, COUNT = KEYS = ("ema_buffers", "ema_buffers_step")


def persistent_buffers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """By module and name, since a module may replace a buffer with a new tensor."""
    names_in = _torch_compat.persistent_buffer_names
    return [(module, name) for module in model.modules() for name in names_in(module)]


class BufferAverage:
    def __init__(self, model: nn.Module) -> None:
        places = persistent_buffers(model)
        self._places = [place for place in places if getattr(*place).is_floating_point()]

    @torch.no_grad()
    def allocate(self, optimizer: Optimizer) -> tuple[State, Group] | None:
        """Returns the state that holds the average, once a parameter has one."""
        if not self._places:
            return None
        first = None
        for *_, state, group in average.averaged(optimizer):
            if VALUES in state:
                return state, group
            first = first or (state, group)
        if first is None:
            return None
        state, device = first[0], first[0]["ema"].device
        if is_capturing(device):
            raise RuntimeError(
                "average_buffers() needs one step before the capture of a CUDA graph"
            )
        with torch.inference_mode(False):
            state[VALUES] = torch.zeros_like(self._flat(device))
            state[COUNT] = torch.zeros((), dtype=torch.float64, device=device)
        return first

    @torch.no_grad()
    def update(self, optimizer: Optimizer, skip: Tensor | int | None) -> None:
        if (holder := self.allocate(optimizer)) is None:
            return
        state, decay = holder[0], holder[1]["ema_decay"]
        mean = self._checked(state)
        count = state[COUNT] = state[COUNT].to(mean.device, torch.float64)
        is_taken = torch.ones((), dtype=torch.bool, device=mean.device)
        if skip is not None:
            is_taken &= (
                skip.to(mean.device).reshape(()) == 0 if isinstance(skip, Tensor) else not skip
            )
        count += is_taken
        values = self._flat(mean.device).to(mean.dtype)
        moved = mean.lerp(values, ((1 - decay) / (1 - decay**count)).to(mean.dtype))
        # An infinite value, as in an attention mask, is its own average.
        torch.where(is_taken, torch.where(values.isinf(), values, moved), mean, out=mean)

    def of_buffers(self, optimizer: Optimizer) -> dict[Tensor, Tensor]:
        """For each buffer, the average of its part on this rank."""
        holder = self.allocate(optimizer)
        if holder is None or holder[0][COUNT] == 0:
            return {}
        buffers = [getattr(*place) for place in self._places]
        parts = self._checked(holder[0]).split([local(buffer).numel() for buffer in buffers])
        return {b: part.view(local(b).shape) for b, part in zip(buffers, parts, strict=True)}

    def _flat(self, device: torch.device) -> Tensor:
        flat = torch.cat([local(getattr(*place)).flatten().to(device) for place in self._places])
        return flat.to(widened(flat.dtype))

    def _checked(self, state: State) -> Tensor:
        mean: Tensor = state[VALUES]
        size = sum(local(getattr(*place)).numel() for place in self._places)
        if mean.shape != (size,):
            raise RuntimeError(
                f"The model's buffers have {size} elements, but their average has {mean.numel()}. "
                f"To start it anew, delete {VALUES!r} from the optimizer's state."
            )
        return mean
