"""The step on inputs that the kernels were not tuned to."""

import os

import pytest
import torch

import _fused_optim
from benchmarks import contenders
from benchmarks.contenders import OURS
from benchmarks.models import MODELS, parameters
from fused_optim._diagnostics.suite import ALGORITHMS
from tests.harness import threads

TABLE = "Corners"
each_algorithm = pytest.mark.parametrize("name", ALGORITHMS)


@pytest.mark.parametrize("model", ["actor-critic", "odd", "mobilenet", "lstm", "vit", "embedding"])
@each_algorithm
def test_other_models(compare, device, name, model, shapes):
    compare(
        "Other models",
        (name, model),
        contenders.steps(ALGORITHMS[name], parameters(shapes, device)),
    )


@each_algorithm
def test_one_group_per_parameter(compare, device, name):
    calls = contenders.steps(ALGORITHMS[name], parameters(MODELS["mobilenet"], device), apart=True)
    compare("Other models", (name, "mobilenet in groups"), calls)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16", "complex64"])
@pytest.mark.parametrize("name", ["Adam", "Nesterov", "RMSprop"])
def test_dtypes(compare, device, name, dtype):
    params = parameters(MODELS["mobilenet"], device, getattr(torch, dtype))
    compare(TABLE, (name, "mobilenet", dtype), contenders.steps(ALGORITHMS[name], params))


@pytest.mark.parametrize("name", ["Adam", "Nesterov", "RMSprop"])
def test_subnormal_state(compare, device, name):
    """Idle moments decay until rounding holds them at a subnormal value."""
    params = parameters(MODELS["lstm"], device)
    for param in params:
        param.grad.zero_()
    optimizers = contenders.optimizers(ALGORITHMS[name], params)
    for optimizer in optimizers.values():
        optimizer.step()
        for state in optimizer.state.values():
            for key in state.keys() - {"step"}:
                state[key].fill_(2**-147)
    calls = {mode: optimizer.step for mode, optimizer in optimizers.items()}
    compare(TABLE, (name, "lstm", "subnormal state"), calls)


@pytest.mark.parametrize("model", ["mobilenet", "vit"])
@pytest.mark.parametrize("name", ["Adam", "Nesterov", "RMSprop"])
def test_one_thread(compare, device, name, model, shapes):
    with threads(1):
        calls = contenders.steps(ALGORITHMS[name], parameters(shapes, device))
        compare(TABLE, (name, model, "one thread"), calls)


@pytest.mark.parametrize("instruction_set", _fused_optim.instruction_sets()[1:])
def test_narrower_instruction_sets(compare, device, instruction_set):
    """Torch keeps its widest, unless ATEN_CPU_CAPABILITY holds it back."""
    calls = contenders.steps(ALGORITHMS["Adam"], parameters(MODELS["mobilenet"], device))
    _fused_optim.use_instruction_set(instruction_set)
    try:
        compare(TABLE, ("Adam", "mobilenet", f"ours held to {instruction_set}"), calls)
    finally:
        _fused_optim.use_instruction_set(_fused_optim.instruction_sets()[0])


def test_ten_times_gpt2(compare, device):
    """One state serves both, since two would not fit."""
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 23 * 2**30:
        pytest.skip("this needs 23 GiB of memory")
    params = parameters(MODELS["llama1b"], device)
    optimizers = contenders.optimizers(ALGORITHMS["AdamW"], params)
    optimizers[OURS].step()
    optimizers["fused"].state = optimizers[OURS].state
    calls = {name: optimizers[name].step for name in (OURS, "fused")}
    compare(TABLE, ("AdamW", "llama1b"), calls)
