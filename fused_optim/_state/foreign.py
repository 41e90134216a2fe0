"""Reads the Adam checkpoints of bitsandbytes, torchao and apex, without importing them."""

from typing import Any

import torch
from torch import Tensor

from fused_optim._checks import Unusable
from fused_optim._options import Group
from fused_optim._state.counts import State
from fused_optim._tensors import local, placed_like

BNB_NESTED = "__bnb_optimizer_quant_state__"
BNB_BLOCK_SIZES = (256, 2048)  # the second in its older releases
MOMENTS = ("exp_avg", "exp_avg_sq")


def group_in_torchs_form(saved: Group, live: Group, states: dict[Any, Any]) -> Group:
    """Also moves apex's step count, which is the group's, into each of the `states`."""
    own_states = [state for key in saved["params"] if isinstance(state := states.get(key), dict)]
    # Lamb counts in its groups too, and has no flag for the kind of Adam's weight decay.
    is_apex = "step" in saved and "step" not in live and "decoupled_weight_decay" in live
    if "betas" not in live or not (is_apex or any(map(_is_foreign, own_states))):
        return saved
    # They save neither the kind of weight decay nor torch's other flags. The constructor's hold.
    group = {name: live[name] for name in live if name != "param_names"} | saved
    if is_apex:
        step = float(group.pop("step"))
        for state in filter(None, own_states):
            state.setdefault("step", step)
    for name in ("lr", "initial_lr"):
        if isinstance(group.get(name), Tensor) and not isinstance(live["lr"], Tensor):
            group[name] = float(group[name])
    return group


def decode_in_place(state: Any, buffers: list[str]) -> None:
    """Gives one parameter's state torch's keys, and plain tensors."""
    if not isinstance(state, dict) or not _is_foreign(state):
        return
    state.update(state.pop(BNB_NESTED, {}))
    if "state1" in state and "state2" in state and set(MOMENTS) <= set(buffers):
        for number, name in enumerate(MOMENTS, 1):
            state[name] = _pop_bnb_moment(state, number)
    for name, value in state.items():
        if _is_torchaos(value):
            shard: Any = local(value)
            state[name] = placed_like(value, shard.dequantize(torch.float32))


def _is_foreign(state: State) -> bool:
    return BNB_NESTED in state or "state1" in state or _is_torchaos(state.get("exp_avg"))


def _is_torchaos(value: Any) -> bool:
    return type(value) is not Tensor and type(local(value)).__module__.startswith("torchao.")


def _pop_bnb_moment(state: State, number: int) -> Tensor:
    """Each 8-bit code is an index into a table, whose value is scaled by its block's maximum."""
    codes: Tensor = state.pop(f"state{number}")
    table, scales = state.pop(f"qmap{number}", None), state.pop(f"absmax{number}", None)
    if codes.is_floating_point():
        return codes
    if table is not None and scales is not None:
        for size in BNB_BLOCK_SIZES:
            if scales.numel() == -(-codes.numel() // size):
                values = table.index_select(0, codes.flatten().int())
                values *= scales.repeat_interleave(size)[: codes.numel()]
                return values.view(codes.shape)  # type: ignore[no-any-return]
    raise Unusable(
        f"bitsandbytes' 8-bit 'state{number}' needs its table, and a scale for each block of "
        f"{' or '.join(map(str, BNB_BLOCK_SIZES))} elements"
    )
