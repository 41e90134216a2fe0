"""What the lower layers know of an optimizer: torch's interface, and the rule that it follows."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

import _fused_optim
from fused_optim import _torch_compat
from fused_optim._options import Group


class RuleOptimizer(Optimizer):
    _algorithm: ClassVar[_fused_optim.Algorithm]
    _torch_class: ClassVar[Any] = None  # the class that it replaces, if that is torch's

    @classmethod
    def _rule_name(cls) -> str:
        return str((cls._torch_class or cls).__name__)

    def _as_torch_optimizer(self, groups: list[Group]) -> Optimizer:
        """An instance of torch's class that shares this one's state, but has these groups."""
        instance: Optimizer = self._torch_class.__new__(self._torch_class)
        vars(instance).update(defaults=self.defaults, state=self.state, param_groups=groups)
        _torch_compat.silence_capturable_warning(instance)
        return instance


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
