"""Float32 master weights to and from their bfloat16 halves, as csrc/formats/master.h has them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fused_optim._options import value_in
from fused_optim._rule import RuleOptimizer
from fused_optim._state.spec import StateSpecs
from fused_optim._tensors import local, placed_like


def params_with_master_bits(optimizer: RuleOptimizer, caller: str) -> list[Tensor]:
    groups = [group for group in optimizer.param_groups if value_in(group, "master_weights")]
    if not groups:
        raise RuntimeError(f"{caller}() needs an optimizer with master_weights=True")
    return [param for group in groups for param in group["params"] if param.dtype == torch.bfloat16]


@torch.no_grad()
def joined(optimizer: RuleOptimizer, param: Tensor) -> Tensor:
    seen = local(param).float()
    if (remainder := optimizer.state.get(param, {}).get("master_bits")) is not None:
        exact = (seen.view(torch.int32) + local(remainder)).view(torch.float32)
        # An old remainder must not change a weight that was set to zero or infinity.
        difference = seen - exact
        seen = torch.where((difference < seen) | (difference > seen), exact, seen)
    return placed_like(param, seen)


@torch.no_grad()
def split_into(optimizer: RuleOptimizer, weights: Mapping[Tensor, Tensor]) -> None:
    """Sets each parameter to the nearest bfloat16, and its master bits to the remainder."""
    specs = StateSpecs(optimizer)
    for group in optimizer.param_groups:
        for param in filter(weights.__contains__, group["params"]):
            exact = local(weights[param]).to(param.device, torch.float32)
            bits = exact.view(torch.int32)
            upper = ((bits + 0x8000 * (exact == exact)) >> 16).to(torch.int16)
            param.copy_(placed_like(param, upper.view(torch.bfloat16)))
            if param.requires_grad:
                specs.of(param, group).allocate(param)
                local(optimizer.state[param]["master_bits"]).copy_(bits)
