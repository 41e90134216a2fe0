"""torch.optim, with each update done by one fused kernel: `import fused_optim as optim`."""

import sys
from typing import TYPE_CHECKING

import torch

# For whatever a newer torch adds. Type checkers would take its classes for ours.
if not TYPE_CHECKING:
    from torch.optim import *  # noqa: F403
from torch.optim import (
    ASGD,
    LBFGS,
    Adafactor,
    Muon,
    Optimizer,
    Rprop,
    SparseAdam,
    lr_scheduler,
    swa_utils,
)
from torch.optim import optimizer as optimizer

from fused_optim import _submodules, optimizers, reference
from fused_optim._diagnostics.explain import explain
from fused_optim.optimizers import *  # noqa: F403
from fused_optim.optimizers import released_pickles as _released_pickles
from fused_optim.optimizers.in_backward import step_in_backward

__version__ = "0.1.0"

__all__ = ["explain", "lr_scheduler", "reference", "step_in_backward", "swa_utils"]
__all__ += ["ASGD", "LBFGS", "Adafactor", "Muon", "Optimizer", "Rprop", "SparseAdam"]
__all__ += optimizers.__all__
__all__ += sorted(set(torch.optim.__all__) - set(__all__))

_submodules.mirror_torchs(sys.modules[__name__], [globals()[name] for name in optimizers.__all__])
_released_pickles.register_old_modules(optimizers)
