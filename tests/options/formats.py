"""The stored formats, and ways to read them."""

import torch

from _fused_optim import least_coded_size
from tests.algorithms import ONE_PER_CLASS
from tests.harness import Run, bits, only

STATE_DTYPES = [torch.float32, torch.bfloat16, torch.int8]
# One tensor is large enough for codes, and ends in a partial block.
SHAPES = [(3, least_coded_size // 3 + 7), (37,), (2, 3, 4, 5)]
EVERYTHING = {
    "max_grad_norm": 40.0,
    "skip_nonfinite": True,
    "ema_decay": 0.9,
    "master_weights": True,
    "state_dtype": torch.int8,
}
FORMATS = [
    (torch.float32, {"state_dtype": torch.bfloat16}),
    (torch.float32, {"state_dtype": torch.int8}),
    (torch.float64, {"state_dtype": torch.float32, "ema_decay": 0.9}),
    (torch.float16, {"state_dtype": torch.bfloat16}),
    (torch.float16, {"state_dtype": torch.int8, "ema_decay": 0.9}),
    (torch.bfloat16, {"state_dtype": torch.float32}),
    (torch.bfloat16, {"state_dtype": torch.int8}),
    (torch.bfloat16, {"master_weights": True}),
    (torch.bfloat16, {"master_weights": True, "state_dtype": torch.float32}),
    (torch.bfloat16, {"master_weights": True, "state_dtype": torch.int8}),
    (torch.bfloat16, EVERYTHING),
]

each_class = only(ONE_PER_CLASS)


def started(algorithm, device, dtype=torch.float32, shapes=SHAPES, **options):
    run = Run(algorithm, device)
    run.start(run.new_params(shapes, dtype), **options)
    return run


def full_weights(opt, param):
    """With their master bits, if they have any."""
    remainder = opt.state.get(param, {}).get("master_bits")
    if remainder is None:
        return param.detach().clone()
    return (param.detach().float().view(torch.int32) + remainder).view(torch.float32)


def weight_bits(run):
    return [bits(p) for p in run.params]


def saved_states(opt):
    """For each parameter in turn, its state with the codes decoded."""
    checkpoint = opt.state_dict()
    keys = [key for group in checkpoint["param_groups"] for key in group["params"]]
    return [checkpoint["state"].get(key, {}) for key in keys]


def assert_same_future(first, second, steps=2):
    second.rng.set_state(first.rng.get_state())
    before = weight_bits(first)
    for run in (first, second):
        run.step(steps)
    assert weight_bits(first) != before
    assert second.stored_bits() == first.stored_bits()
