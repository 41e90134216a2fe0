"""The moving average of the weights, which the kernels keep in the state as `ema`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

import _fused_optim
from fused_optim._checks import Unusable
from fused_optim._options import Group, is_changed
from fused_optim._rule import RuleOptimizer, params_of
from fused_optim._state import counts
from fused_optim._state.counts import State
from fused_optim._state.spec import StateSpecs
from fused_optim._tensors import local, widened


def check_is_on(optimizer: Optimizer, caller: str) -> None:
    if not any(is_changed(group, "ema_decay") for group in optimizer.param_groups):
        raise RuntimeError(f"{caller}() needs an optimizer with ema_decay")


def averaged(optimizer: Optimizer) -> Iterator[tuple[int, int, Tensor, State, Group]]:
    """Each parameter that has an average, after the index of its group and its own."""
    for group_index, group in enumerate(optimizer.param_groups):
        if is_changed(group, "ema_decay"):
            for index, param in enumerate(group["params"]):
                if (state := optimizer.state.get(param, {})).get("ema") is not None:
                    yield group_index, index, param, state, group


def of_params(optimizer: RuleOptimizer) -> dict[Tensor, Tensor]:
    """Leaves out a parameter whose average has not had a step yet."""
    found, specs = [], StateSpecs(optimizer)
    for group_index, index, param, state, group in averaged(optimizer):
        if not _is_plainly_sound(state["ema"], param):
            try:
                specs.of(param, group).check(state, param)
            except Unusable as cause:
                groups = optimizer.param_groups
                raise cause.named("Cannot use the average of", groups, group_index, index) from None
        found.append({"param": param, "ema": state["ema"], "count": state.get("ema_step", 1)})
    counts.move((one, "count", counts.CPU) for one in found if counts.is_on_gpu(one["count"]))
    return {one["param"]: one["ema"] for one in found if one["count"]}


def _is_plainly_sound(average: Tensor, param: Tensor) -> bool:
    return (
        type(average) is Tensor
        and average.dtype == widened(param.dtype)
        and _fused_optim.lines_up(param, average)
    )


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Whether this is the step with which torch.distributed.checkpoint creates state to load into.

    It comes before the weights are loaded, so it must not count for the average.
    """
    groups = optimizer.param_groups
    if optimizer.state or not any(is_changed(group, "ema_decay") for group in groups):
        return False
    grads = (param.grad for param in params_of(optimizer) if param.requires_grad)
    return not any(group["lr"] for group in groups) and all(
        grad is not None and not local(grad).to_dense().any() for grad in grads
    )


@torch.no_grad()
def restart(optimizer: Optimizer) -> None:
    for *_, state, _ in averaged(optimizer):
        state["ema"].zero_()
        state["ema_step"].zero_()
