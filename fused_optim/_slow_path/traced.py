"""A step that a tracer records. It sees only torch's operations, so torch's code takes it."""

from fused_optim._checks import Unusable
from fused_optim._rule import RuleOptimizer
from fused_optim._slow_path import fallback
from fused_optim._slow_path.classify import check_torch_suffices


def step(optimizer: RuleOptimizer, tracer: str) -> None:
    groups, reason = optimizer.param_groups, f"the step runs under {tracer}"
    for group_index, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            if param.grad is None:
                continue
            try:
                check_torch_suffices(optimizer, param, group, reason)
                if group.get("skip_nonfinite"):
                    raise Unusable(f"it needs torch's code ({reason}), which has no skip_nonfinite")
            except Unusable as cause:
                raise cause.named("Cannot update", groups, group_index, index) from None
            fallback.warn_of_rounding(param, group, reason)
    fallback.step(optimizer, {index: group["params"] for index, group in enumerate(groups)})
