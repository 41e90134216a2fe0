"""The optimizers. Each takes the arguments of the class that it replaces, and those of `Options`.

`foreach` and `fused` are accepted everywhere, and neither turns the kernels off. `fused=True`
also lets a GradScaler leave unscaling and skipping to the kernel. In the equations, w is a weight
and t counts its steps from 1.
"""

from fused_optim.optimizers.adadelta import Adadelta
from fused_optim.optimizers.adagrad import Adagrad
from fused_optim.optimizers.adam import Adam, AdamW
from fused_optim.optimizers.adamax import Adamax
from fused_optim.optimizers.lamb import Lamb
from fused_optim.optimizers.nadam import NAdam
from fused_optim.optimizers.radam import RAdam
from fused_optim.optimizers.rmsprop import RMSprop
from fused_optim.optimizers.sgd import SGD

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "NAdam",
    "RAdam",
    "RMSprop",
]
