"""What users call besides an ordinary step, with AdamW."""

import io
import subprocess
import sys
from functools import partial

import pytest
import torch

import fused_optim
from benchmarks import contenders
from benchmarks.contenders import OURS
from benchmarks.models import parameters
from fused_optim._diagnostics.suite import ALGORITHMS

TABLE, ADAMW = "Other interfaces", ALGORITHMS["AdamW"]
each_model = pytest.mark.parametrize("model", ["actor-critic", "mobilenet", "vit"])


def builders(params):
    modes = ADAMW.torch_modes(params[0].device)
    theirs = {name: partial(ADAMW.build, torch.optim, params, **modes[name]) for name in modes}
    return {OURS: partial(ADAMW.build, fused_optim, params), **theirs}


def started(params):
    optimizers = contenders.optimizers(ADAMW, params)
    for optimizer in optimizers.values():
        optimizer.step()
    return optimizers


@each_model
def test_constructor(compare, device, model, shapes):
    compare(TABLE, ("constructor", model), builders(parameters(shapes, device)))


@each_model
def test_first_step(compare, device, model, shapes):
    optimizers = started(parameters(shapes, device))

    def forget_state():
        for optimizer in optimizers.values():
            optimizer.state.clear()

    calls = {name: optimizer.step for name, optimizer in optimizers.items()}
    compare(TABLE, ("first step", model), calls, prepare=forget_state)


@each_model
def test_state_dict(compare, device, model, shapes):
    calls = {name: opt.state_dict for name, opt in started(parameters(shapes, device)).items()}
    compare(TABLE, ("state_dict", model), calls)


@each_model
def test_load_state_dict(compare, device, model, shapes):
    optimizers = started(parameters(shapes, device))
    calls = {name: partial(o.load_state_dict, o.state_dict()) for name, o in optimizers.items()}
    compare(TABLE, ("load_state_dict", model), calls)


@pytest.mark.parametrize("model", ["vit"])
def test_checkpoint_with_8_bit_state(compare, device, model, shapes):
    """Through memory and back, against torch's float32 state."""
    params = parameters(shapes, device)
    optimizers = {
        OURS: fused_optim.AdamW(params, state_dtype=torch.int8),
        "fused": torch.optim.AdamW(params, fused=True),
    }

    def save_and_load(optimizer):
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        file.seek(0)
        optimizer.load_state_dict(torch.load(file))

    for optimizer in optimizers.values():
        optimizer.step()
    calls = {name: partial(save_and_load, optimizer) for name, optimizer in optimizers.items()}
    compare(TABLE, ("save and load 8-bit state", model), calls)


@each_model
def test_ema_weights(compare, device, model, shapes):
    params = parameters(shapes, device)
    optimizer = fused_optim.AdamW(params, ema_decay=0.999)
    optimizer.step()
    averages = [param.detach().clone() for param in params]

    def ours():
        with optimizer.ema_weights():
            pass

    @torch.no_grad()
    def by_hand():
        weights = [param.clone() for param in params]
        torch._foreach_copy_(params, averages)
        torch._foreach_copy_(params, weights)

    compare(TABLE, ("ema_weights", model), {OURS: ours, "foreach copies": by_hand})


@each_model
def test_step_in_backward(compare, device, model, shapes):
    """Against torch's recipe: an optimizer for each parameter, stepped from its hook."""
    ours, theirs = parameters(shapes, device), parameters(shapes, device)
    grads = [param.grad for param in parameters(shapes, device)]
    optimizer = fused_optim.AdamW(ours)
    fused_optim.step_in_backward(optimizer)
    optimizers = {param: torch.optim.AdamW([param], fused=True) for param in theirs}

    def step_one(param):
        optimizers[param].step()
        optimizers[param].zero_grad()

    for param in theirs:
        param.register_post_accumulate_grad_hook(step_one)

    def our_pass():
        torch.autograd.backward(ours, grads)
        optimizer.zero_grad()

    calls = {OURS: our_pass, "fused": partial(torch.autograd.backward, theirs, grads)}
    compare(TABLE, ("step_in_backward", model), calls)


def test_import(compare):
    """A new process, up to its first optimizer."""

    def start(module):
        code = f"import torch, {module}; {module}.AdamW([torch.ones(1)])"
        return partial(subprocess.run, [sys.executable, "-c", code], check=True)

    compare(TABLE, ("import",), {OURS: start("fused_optim"), "default": start("torch.optim")})
