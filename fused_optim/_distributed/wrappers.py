"""The wrappers that give an optimizer a share or a copy of the model's parameters."""

import inspect
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from fused_optim import _torch_compat
from fused_optim._options import Group, is_changed
from fused_optim._tensors import widened

_IS_AVAILABLE = dist.is_available()
ZERO = "ZeroRedundancyOptimizer"


def has_process_group() -> bool:
    return _IS_AVAILABLE and dist.is_initialized()


def innermost(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap an optimizer as `optimizer`, and ZeRO as `optim`."""
    for name in ("optimizer", "optim"):
        if isinstance(inner := getattr(optimizer, name, None), Optimizer):
            return innermost(inner)
    return optimizer


def reshard(model: nn.Module) -> None:
    """FSDP2 may hold gathered copies, which it would not refresh after a change of the shards."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


@dataclass
class Wrapping:
    """What the constructor saw of the code around an optimizer."""

    zero: weakref.ref[Any] | None = None
    began_with_parameters: bool = False
    is_offloaded_by_torchao: bool = False

    @staticmethod
    def of(params: list[Tensor]) -> "Wrapping":
        zero = _under_construction("torch.distributed.optim.zero_redundancy_optimizer")
        if zero is not None:
            # ZeRO would put the process group into its checkpoints, where it cannot be saved.
            for settings in (zero.defaults, *zero.param_groups):
                settings.pop("norm_group", None)
        are_parameters = _are_parameters(params)
        is_offloaded = _under_construction("torchao.optim.cpu_offload") is not None
        return Wrapping(None if zero is None else weakref.ref(zero), are_parameters, is_offloaded)

    def check_suits(self, group: Group) -> None:
        if not self.is_offloaded_by_torchao:
            return
        for name in ("max_grad_norm", "skip_nonfinite", "ema_decay"):
            if is_changed(group, name):
                raise ValueError(
                    f"{name} needs the whole model, but CPUOffloadOptimizer makes an optimizer "
                    "for a copy of each tensor. Leave it out, or use FSDP2's CPUOffloadPolicy."
                )

    def sharder_of(self, params: Iterable[Tensor]) -> str | None:
        """The wrapper that has made these plain tensors one rank's share of the model."""
        if self.zero is not None:
            return ZERO
        is_flattened = any(map(_torch_compat.is_flattened_by_fsdp1, params))
        return "FullyShardedDataParallel" if is_flattened else None

    def are_copies(self, tensors: list[Tensor]) -> bool:
        """DeepSpeed and its like put flat float32 copies in the place of the parameters."""
        return self.began_with_parameters and not _are_parameters(tensors)

    def check_tensors_are_whole(self, groups: list[Group], rule: str) -> None:
        """For a rule that takes sums over each tensor."""
        for params in filter(None, (group["params"] for group in groups)):
            is_partition = len(params) == params[0].dim() == 1 and self.are_copies(params)
            if is_partition or _torch_compat.is_flattened_by_fsdp1(params[0]):
                raise RuntimeError(
                    f"{rule} takes sums over each tensor, but a wrapper such as DeepSpeed or "
                    "FullyShardedDataParallel has cut the tensors into flat shares. Use FSDP2."
                )

    def with_other_ranks(self, values: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Under ZeRO, adds the values that other ranks have for their parameters."""
        if self.zero is None or (zero := self.zero()) is None:
            return values
        group, whole = zero.process_group, {}
        for param, owner in _torch_compat.zero_owners(zero).items():
            own = values.get(param, param).detach()
            whole[param] = own.to(
                widened(param.dtype), memory_format=torch.contiguous_format, copy=True
            )
            dist.broadcast(whole[param], group=group, group_src=owner)
        return whole


def _are_parameters(tensors: list[Tensor]) -> bool:
    is_usual = set(map(type, tensors)) <= {nn.Parameter}
    return is_usual or all(isinstance(tensor, nn.Parameter) for tensor in tensors)


def _under_construction(module_name: str) -> Any:
    """Found among the callers: such a wrapper leaves no mark on the optimizer or the parameters."""
    module = sys.modules.get(module_name)
    frame = inspect.currentframe() if module else None
    while frame is not None and frame.f_globals is not vars(module):
        frame = frame.f_back
    return frame and frame.f_locals.get("self")
