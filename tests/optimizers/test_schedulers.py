"""Every scheduler of torch.optim.lr_scheduler drives our optimizers as it drives torch's."""

import inspect

import pytest
import torch
from torch.optim import lr_scheduler

from tests.algorithms import named
from tests.harness import cases, only

STEPS = 10


def two_schedulers(opt):
    return [lr_scheduler.LinearLR(opt, total_iters=3), lr_scheduler.ExponentialLR(opt, 0.8)]


ARGUMENTS = {
    "ChainedScheduler": lambda opt: [two_schedulers(opt)],
    "ConstantLR": lambda opt: [opt, 0.5, 3],
    "CosineAnnealingLR": lambda opt: [opt, STEPS],
    "CosineAnnealingWarmRestarts": lambda opt: [opt, 4],
    "CyclicLR": lambda opt: [opt, 0.01, 0.1, 3],
    "ExponentialLR": lambda opt: [opt, 0.8],
    "LambdaLR": lambda opt: [opt, lambda epoch: 1 / (1 + epoch)],
    "LinearLR": lambda opt: [opt, 0.1, 1.0, 5],
    "MultiStepLR": lambda opt: [opt, [2, 5]],
    "MultiplicativeLR": lambda opt: [opt, lambda epoch: 0.8],
    "OneCycleLR": lambda opt: [opt, 0.1, STEPS + 1],
    "PolynomialLR": lambda opt: [opt, STEPS, 2.0],
    "ReduceLROnPlateau": lambda opt: [opt, "min", 0.5, 1],
    "SequentialLR": lambda opt: [opt, two_schedulers(opt), [4]],
    "StepLR": lambda opt: [opt, 3],
}


def test_every_scheduler_of_torch_is_covered():
    base = lr_scheduler.LRScheduler
    classes = inspect.getmembers(lr_scheduler, inspect.isclass)
    found = {name for name, kind in classes if issubclass(kind, base) and name[0] != "_"}
    assert found - {base.__name__} == ARGUMENTS.keys()


@only(named("adamw", "sgd_nesterov", "rmsprop_momentum"), "pair")
@cases("as_lr", [float, torch.tensor])
@cases("name", ARGUMENTS)
@pytest.mark.filterwarnings(r"error:.*optimizer\.step\(\)")  # a scheduler that missed the step
def test_scheduler_gives_the_run_of_torch(pair, name, as_lr):
    for run in pair:
        run.start(lr=as_lr(0.05))
        scheduler = getattr(lr_scheduler, name)(*ARGUMENTS[name](run.opt))
        stalled_metric = [1.0] if name == "ReduceLROnPlateau" else []
        rates = set()
        for _ in range(STEPS):
            rates.add(float(run.opt.param_groups[0]["lr"]))
            run.step()
            scheduler.step(*stalled_metric)
        assert len(rates) > 1
    pair.check()
