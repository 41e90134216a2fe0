"""Whole training steps, forward and backward included, on the models and data of reproduce/."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch

import fused_optim
from benchmarks.contenders import OURS
from fused_optim._diagnostics.suite import ALGORITHMS
from reproduce.experiments import EXPERIMENTS
from reproduce.training import Training

WHITENED = 5000  # images; the time of a step does not depend on how many there are


@pytest.mark.parametrize(
    ("experiment", "name"),
    [
        *[(e, "Adam") for e in ("logreg-mnist", "logreg-imdb", "convnet", "vae")],
        *[("mlp", name) for name in ("Adam", "Nesterov", "Adagrad", "RMSprop", "Adadelta")],
    ],
)
def test_epoch(compare, request, device, experiment, name):
    if (data := request.config.getoption("data")) is None:
        pytest.skip("needs --data")
    if device.type == "cuda" and name == "Adagrad":
        pytest.skip("torch's Adagrad cannot be captured in a graph")
    described, algorithm = EXPERIMENTS[experiment], ALGORITHMS[name]
    method = next((m for m in described.methods if m.name == name), described.methods[1])
    inputs, labels = (tensor.to(device) for tensor in described.data(data))
    steps = len(inputs) / method.minibatch
    if described.prepare:
        inputs = described.prepare(inputs[:WHITENED])
    order = torch.randperm(len(inputs), device=device)
    batches = order.split(method.minibatch)[:-1]

    def stepper(module, **mode):
        optimizer = partial(algorithm.build, module, **mode)
        training = Training(dataclasses.replace(method, optimizer=optimizer), 0, inputs, labels)
        stream = itertools.cycle(batches)
        return lambda: training.step(next(stream))

    modes = algorithm.torch_modes(device)
    calls = {OURS: stepper(fused_optim), **{m: stepper(torch.optim, **modes[m]) for m in modes}}
    compare("An epoch of training", (name, experiment), calls, times=steps)
