"""Loads an optimizer that version 0.1.0 pickled whole, as `torch.save(optimizer)` does."""

import sys
from types import ModuleType
from typing import Any

from fused_optim._state.quantized import QuantizedState
from fused_optim._tensors import placed_like
from fused_optim.optimizers.status import Status


class _Status:
    skipped_steps: Any = None


def register_old_modules(optimizers: ModuleType) -> None:
    """A pickle names the modules that its classes were in."""
    sys.modules["fused_optim.algorithms"] = optimizers
    sys.modules["fused_optim._base"] = sys.modules[__name__]


def upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(old := attributes.get("_status"), _Status):
        return attributes
    status = Status(is_constructed=True, grad_norm=vars(old)["grad_norm"])
    if old.skipped_steps is not None:
        status.skips.start_from(int(old.skipped_steps), old.skipped_steps.device)
    for param, state in attributes["state"].items():
        for name in [key.removesuffix("_codes") for key in state if key.endswith("_codes")]:
            codes, scales = state.pop(f"{name}_codes"), state.pop(f"{name}_scales")
            state[name] = placed_like(param, QuantizedState(codes, scales))
    return attributes | {"_status": status}
