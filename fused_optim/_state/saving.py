"""Puts a state dict in the form that torch's classes and checkpoint tools take."""

from typing import Any

import torch
from torch.optim.optimizer import StateDict

from fused_optim._checks import Unusable
from fused_optim._options import dtype_name
from fused_optim._state import counts
from fused_optim._state.quantized import decoded, is_quantized
from fused_optim._tensors import local


def put_in_torchs_form(optimizer: Any, checkpoint: StateDict) -> None:
    """A post-hook of `state_dict`. The live state is left as it is."""
    numbers = [*counts.COUNTS, *optimizer._algorithm.scalars]
    states, to_the_host = checkpoint["state"], []
    for group_index, saved in enumerate(checkpoint["param_groups"]):
        if saved.get("state_dtype") is not None:  # distributed checkpoints refuse a torch.dtype
            saved["state_dtype"] = dtype_name(saved["state_dtype"])
        counts_stay = saved.get("capturable") or saved.get("fused")
        may_differ = "state_dtype" in saved or (torch.cuda.is_initialized() and not counts_stay)
        for index, key in enumerate(saved["params"]):
            live = states.get(key)
            if not isinstance(live, dict) or not (may_differ or "master_bits" in live):
                continue
            try:
                state = {name: _exported(name, value) for name, value in live.items()}
            except Unusable as cause:
                groups = optimizer.param_groups
                raise cause.named("Cannot save", groups, group_index, index) from None
            on_gpu = [name for name in numbers if counts.is_on_gpu(state.get(name))]
            moves = [(state, name, counts.CPU) for name in on_gpu if not counts_stay]
            if moves or any(state[name] is not live[name] for name in live):
                states[key] = state
                to_the_host += moves
    counts.move(to_the_host)


def _exported(name: str, value: Any) -> Any:
    if name == "master_bits":  # neither gloo nor NCCL can gather int16
        return value.int()
    if not is_quantized(value):
        return value
    # Decoded, 8-bit state can be resharded, and torch's class can resume from it.
    local(value).whole.check(f"state {name!r}")  # type: ignore[attr-defined]
    return decoded(value)
