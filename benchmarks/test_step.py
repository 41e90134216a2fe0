"""The public `step()` on real models."""

import pytest
import torch

import fused_optim
from benchmarks import contenders
from benchmarks.contenders import COMPILED, OURS
from benchmarks.models import MODELS, parameters
from benchmarks.report import SUITE
from fused_optim._diagnostics.suite import ALGORITHMS

each_algorithm = pytest.mark.parametrize("name", ALGORITHMS)


@pytest.mark.parametrize("model", ["logreg", "mlp", "lora", "resnet50", "gpt2", "llama1b"])
@each_algorithm
def test_suite(compare, request, device, name, model, shapes):
    algorithm, params = ALGORITHMS[name], parameters(shapes, device)
    calls = contenders.steps(algorithm, params)
    if f"{name}-{model}" in request.config.getoption("compiled").split(","):
        calls[COMPILED] = contenders.compiled_step(algorithm, params)
    compare(SUITE, (name, model), calls, params=params)


@pytest.mark.parametrize("model", ["mlp", "gpt2", "llama1b"])
@each_algorithm
def test_bfloat16(compare, device, name, model, shapes):
    algorithm, params = ALGORITHMS[name], parameters(shapes, device, torch.bfloat16)
    calls = contenders.steps(algorithm, params)
    compare("Steps in bfloat16", (name, model), calls, params=params)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each_algorithm
def test_misaligned_gradients(compare, device, name, dtype):
    if device.type == "cpu" and name != "Adam":
        pytest.skip("the CPU kernels have one path for every alignment")
    params = parameters(MODELS["gpt2"], device, getattr(torch, dtype))
    for param in params:
        shifted = param.new_empty(param.numel() + 1)[1:]
        param.grad = shifted.view_as(param).copy_(param.grad)
    calls = contenders.steps(ALGORITHMS[name], params)
    compare("Misaligned gradients", (name, "gpt2", dtype), calls, params=params)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [("lora7b", "float32"), ("resnet50", "float16"), ("gpt2", "float16"), ("resnet50", "float64")],
)
def test_other_inputs(compare, device, model, shapes, dtype):
    algorithm, params = ALGORITHMS["Adam"], parameters(shapes, device, getattr(torch, dtype))
    calls = contenders.steps(algorithm, params)
    compare("Other inputs", ("Adam", model, dtype), calls, params=params)


def test_float16_with_bfloat16_state(compare, device):
    """As many bytes as torch moves. By default our state is twice as wide as its state."""
    params = parameters(MODELS["gpt2"], device, torch.float16)
    calls = contenders.steps(ALGORITHMS["Adam"], params)
    calls[OURS] = fused_optim.Adam(params, state_dtype=torch.bfloat16).step
    compare("Other inputs", ("Adam", "gpt2", "float16, bfloat16 state"), calls, params=params)
