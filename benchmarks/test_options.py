"""The options, each beside torch's fastest way to do the same work, and beside 8-bit peers."""

import importlib.util

import pytest
import torch

import fused_optim
from benchmarks.contenders import OURS
from benchmarks.models import parameters

MAX_NORM, DECAY = 1.0, 0.999
SETS = ["logreg", "mlp", "lora", "resnet50", "gpt2"]
LARGER = ["gpt2-medium", "llama1b"]


def clip_and_step(params, average=False):
    """Clipping scales the gradients down once, so they stay in range however often it runs."""
    optimizer = torch.optim.AdamW(params, fused=True)
    averages = [param.detach().clone() for param in params] if average else []

    @torch.no_grad()
    def step():
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True)
        optimizer.step()
        if average:
            torch._foreach_lerp_(averages, params, 1 - DECAY)

    return step


@pytest.mark.parametrize("model", SETS + LARGER)
def test_clip_and_average(compare, device, model, shapes):
    params = parameters(shapes, device)
    ours = fused_optim.AdamW(params, max_grad_norm=MAX_NORM, ema_decay=DECAY)
    calls = {OURS: ours.step, "fused": clip_and_step(params, average=True)}
    table = "Clip, AdamW and average in float32" + ", larger models" * (model in LARGER)
    compare(table, (model,), calls)


@pytest.mark.parametrize("model", ["gpt2", *LARGER])
@pytest.mark.parametrize("state", ["int8", "bfloat16"])
def test_master_bits_against_float32(compare, device, model, shapes, state):
    ours = fused_optim.AdamW(
        parameters(shapes, device, torch.bfloat16),
        max_grad_norm=MAX_NORM,
        master_weights=True,
        state_dtype=getattr(torch, state),
    )
    calls = {OURS: ours.step, "fused": clip_and_step(parameters(shapes, device))}
    compare("Clip and AdamW with master bits, against float32", (model, state, "state"), calls)


PEERS = {
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit", {}),
    "torchao": ("torchao.optim", "AdamW8bit", {}),
    "flashoptim": ("flashoptim", "FlashAdamW", {"master_weight_bits": None}),
}


@pytest.mark.parametrize("model", [*SETS, "llama1b"])
@pytest.mark.parametrize("peer", PEERS)
def test_int8_peers(compare, device, peer, model, shapes):
    module, class_name, settings = PEERS[peer]
    if importlib.util.find_spec(peer) is None:
        pytest.skip('needs the "peers" extra')
    if peer == "flashoptim" and device.type == "cpu":
        pytest.skip("FlashOptim runs on GPUs alone")
    params = parameters(shapes, device)
    torch.compiler.reset()
    theirs = getattr(importlib.import_module(module), class_name)(params, **settings)
    calls = {OURS: fused_optim.AdamW(params, state_dtype=torch.int8).step, peer: theirs.step}
    # torchao compiles for each shape, and would fall back to eager code past this limit.
    with torch._dynamo.config.patch(recompile_limit=256):
        compare(f"AdamW with 8-bit state, against {peer}", (model,), calls)
