"""Decides and counts the steps that `skip_nonfinite` skips, without waiting for the device."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fused_optim._tensors import is_capturing

# A GradScaler that starts from its default scale skips half as many at most.
LONG_RUN = 32


def should_skip(norm: Tensor, found_inf: Tensor | int | None) -> Tensor:
    """1 to skip the step, or else 0."""
    not_zero_to_skip = norm * 0  # NaN unless the norm is finite
    if isinstance(found_inf, Tensor):
        not_zero_to_skip += found_inf.to(norm.device).reshape(())
    return not_zero_to_skip.ne_(0)


class SkipCounter:
    def __init__(self) -> None:
        self._skipped: Tensor | None = None
        self._on_host: Any = 0  # the count as it was LONG_RUN steps ago
        self._count_before = 0  # and as it was LONG_RUN steps before that
        self._steps = 0

    def __int__(self) -> int:
        return 0 if self._skipped is None else int(self._skipped)

    def prepare(self, device: torch.device) -> None:
        if self._skipped is None or self._skipped.device != device:
            if is_capturing(device):
                raise RuntimeError(
                    "skip_nonfinite needs one step before the capture of a CUDA graph"
                )
            self.start_from(int(self), device)

    def start_from(self, count: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._skipped = torch.full((), count, dtype=torch.float64, device=device)
            self._on_host = torch.full(
                (), count, dtype=torch.float64, device="cpu", pin_memory=device.type == "cuda"
            )
        self._count_before = count

    def add(self, skip: Tensor) -> None:
        assert self._skipped is not None
        self._skipped += skip  # in place, so that graph replays count
        self._steps += 1
        if self._steps % LONG_RUN or is_capturing(skip.device):
            return
        count = int(self._on_host)
        self._on_host.copy_(self._skipped, non_blocking=True)
        all_were_skipped, self._count_before = count - self._count_before == LONG_RUN, count
        if all_were_skipped:
            warnings.warn(
                f"skip_nonfinite has skipped at least {LONG_RUN} steps in a row, so the model is "
                "not learning. torch.autograd.detect_anomaly() finds where the NaN arises.",
                RuntimeWarning,
                stacklevel=1,
            )
