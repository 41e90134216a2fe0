"""The global norm of the gradients, for `max_grad_norm` and `skip_nonfinite`."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from fused_optim._distributed.agreement import NormComparison
from fused_optim._distributed.replicas import ReplicaWatch
from fused_optim._distributed.wrappers import Wrapping, has_process_group
from fused_optim._gradients import squares
from fused_optim._options import NormGroup
from fused_optim._rule import params_of
from fused_optim._tensors import is_capturing, is_dtensor

REMEDY = (
    "Pass norm_group=, the process group whose ranks hold the different parts, for the norm of "
    'the whole model. If the ranks train apart, pass norm_group="local".'
)


class GlobalNorm:
    def __init__(self) -> None:
        self._group: NormGroup = None
        self._norm: Tensor | None = None
        self._comparison, self._compared_for = NormComparison(), (0, 0)
        self._replicas = ReplicaWatch()

    def __reduce__(self) -> Any:
        """A process group cannot be saved. Without it, ranks that differ are told to set it."""
        return GlobalNorm, (), {"_group": self._group if self._group == "local" else None}

    def __deepcopy__(self, memo: Any) -> "GlobalNorm":
        copy = GlobalNorm()
        copy.group = self._group
        return copy

    @property
    def group(self) -> NormGroup:
        return self._group

    @group.setter
    def group(self, group: NormGroup) -> None:
        is_group = dist.is_available() and isinstance(group, dist.ProcessGroup)
        if not (is_group or group is None or group == "local"):
            raise ValueError(
                f'Invalid norm_group value: {group!r}; it must be None, "local" or a process '
                "group that this rank is in"
            )
        self._group, self._replicas = group, ReplicaWatch()

    def check_covers(
        self, params: list[Tensor], wrapping: Wrapping, error: type[Exception]
    ) -> None:
        if self._group is None and (sharder := wrapping.sharder_of(params)):
            raise error(
                f"max_grad_norm and skip_nonfinite need all gradients, and under {sharder} this "
                f"optimizer has only one rank's share. {REMEDY}"
            )

    def measure(
        self, optimizer: Optimizer, wrapping: Wrapping, grad_scale: Tensor | None
    ) -> Tensor:
        """The unscaled norm in float64."""
        params = params_of(optimizer)
        if len(optimizer.state) > len(params) and wrapping.are_copies(params):
            raise RuntimeError(
                "max_grad_norm and skip_nonfinite need all gradients in one step(), but a wrapper "
                "such as DeepSpeed steps one group at a time, which no norm_group can make up "
                "for. Use the wrapper's own clipping, gradient_clipping in DeepSpeed."
            )
        group = None if isinstance(self._group, str) else self._group
        total = squares.over_meshes(params, group)
        if group is not None:
            self._check_ranks_differ(params, group, total)
            total = squares.over_group(total, group)
        norm = total.sqrt_() if total.is_cpu else torch.sqrt(total, out=self._kept_on(total.device))
        if grad_scale is not None:
            norm /= grad_scale.to(norm.device).reshape(())
        if self._group is None and has_process_group():
            self._check_ranks_agree(params, wrapping, norm)
        return norm

    def _kept_on(self, device: torch.device) -> Tensor:
        """Always the same tensor, which the replays of a CUDA graph write to as well."""
        if self._norm is None or self._norm.device != device:
            with torch.inference_mode(False):
                self._norm = torch.empty((), dtype=torch.float64, device=device)
        return self._norm

    def _check_ranks_differ(
        self, params: list[Tensor], group: "dist.ProcessGroup", own: Tensor
    ) -> None:
        if self._replicas.is_done or group.size() == 1 or is_capturing(own.device):
            return
        # A DTensor's sum is the same on each rank, and is counted once all the same.
        mine = own.new_zeros(()) + group.rank() if any(map(is_dtensor, params)) else own
        mine = mine.nan_to_num(math.inf, math.inf)
        most, negated_least = squares.over_group(
            torch.stack([mine, -mine]), group, dist.ReduceOp.MAX
        ).tolist()
        if dist.get_backend(group) != "fake" and self._replicas.sees_replicas(-negated_least, most):
            raise RuntimeError(
                "The ranks of norm_group have the same gradients, as under DDP or DeepSpeed's "
                "stage 0, so the norm would count each of them several times. Leave out norm_group."
            )

    def _check_ranks_agree(self, params: list[Tensor], wrapping: Wrapping, norm: Tensor) -> None:
        # A wrapper that shards the parameters later changes their number or their sizes.
        outline = (len(params), params[0].numel() if params else 0)
        if outline != self._compared_for:
            self._comparison, self._compared_for = NormComparison(), outline
        if self._comparison.is_done:
            return
        self.check_covers(params, wrapping, RuntimeError)
        if dist.get_world_size() == 1 or dist.get_backend() == "fake":
            self._comparison.is_done = True
        elif not is_capturing(norm.device) and self._comparison.differs_after(float(norm)):
            raise RuntimeError(
                "max_grad_norm and skip_nonfinite need all gradients, but the ranks have different "
                f"ones, as the stages of a pipeline do. Each would clip and skip alone. {REMEDY}"
            )
