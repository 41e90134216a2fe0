"""Float32 master weights to and from their bfloat16 halves."""

from collections.abc import Mapping

import torch
from torch import Tensor

import _fused_optim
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
    weights = local(param).detach().contiguous()
    seen = weights.float()
    if (remainder := optimizer.state.get(param, {}).get("master_bits")) is not None:
        _fused_optim.decode(seen, weights, local(remainder).to(torch.int16).contiguous())
    return placed_like(param, seen)


@torch.no_grad()
def split_into(optimizer: RuleOptimizer, weights: Mapping[Tensor, Tensor]) -> None:
    """Sets each parameter to the nearest bfloat16, and its master bits to the remainder."""
    specs = StateSpecs(optimizer)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param in weights:
                exact = local(weights[param]).to(param.device, torch.float32).contiguous()
                upper = torch.empty_like(exact, dtype=torch.bfloat16)
                bits = torch.empty_like(exact, dtype=torch.int16)
                _fused_optim.encode(exact, upper, bits)
                param.copy_(placed_like(param, upper))
            if param.requires_grad and (spec := specs.of(param, group)).has_kernel:
                spec.allocate(param)
                if param in weights:
                    local(optimizer.state[param]["master_bits"]).copy_(bits)
