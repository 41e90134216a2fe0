"""What a call costs apart from the arithmetic."""

import functools

import pytest
import torch

from benchmarks import contenders
from benchmarks.models import MODELS, parameters
from benchmarks.race import Result
from fused_optim._diagnostics.suite import ALGORITHMS

TABLE = "Host cost"


@pytest.mark.parametrize("tensors", [1, 100, 1000, 10_000])
def test_tiny_tensors(compare, results, device, tensors):
    calls = contenders.steps(ALGORITHMS["Adam"], parameters([(4,)] * tensors, device))
    many = compare(TABLE, ("Adam step,", f"{tensors:,}", "tiny"), calls)
    if tensors > 1 and (one := next((r for r in results if r.case[1:] == ("1", "tiny")), None)):
        each = {k: (many.seconds[k] - one.seconds[k]) / (tensors - 1) for k in many.seconds}
        results.append(Result(TABLE, ("each further tensor",), each))


@pytest.mark.parametrize("model", ["logreg", "lora", "resnet50"])
@pytest.mark.parametrize("how", ["drop", "free", "zero"])
def test_zero_grad(compare, device, how, model):
    """With "drop" the gradients live on elsewhere, as in DDP's buckets, so none is freed."""
    params = parameters(MODELS[model], device)
    kept = [param.grad for param in params]

    def give_gradients():
        for param, grad in zip(params, kept, strict=True):
            param.grad = torch.ones_like(grad) if how == "free" else grad

    calls = {
        name: functools.partial(optimizer.zero_grad, set_to_none=how != "zero")
        for name, optimizer in contenders.optimizers(ALGORITHMS["Adam"], params).items()
    }
    compare("zero_grad", (how, model), calls, prepare=give_gradients)
