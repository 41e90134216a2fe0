"""A few steps of every kernel, with tails, misaligned gradients and both sizes of launch table.

The digests compare back ends bit for bit. `python -m tests.sweep DEVICE [ALGORITHM ...]`
prints them, and is short enough to run under a sanitizer.
"""

import hashlib
import json
import sys

import torch

from tests.algorithms import ALGORITHMS, named
from tests.harness import NARROW, WIDE, Run
from tests.layouts import off_alignment

BF16, FP16, INT8 = torch.bfloat16, torch.float16, torch.int8
SHAPES = [(7,), (2, 2101), (0,)]

# The parameters' dtype, that of their gradients if it differs, and the options.
CASES = [
    *[(dtype, None, {}) for dtype in WIDE + NARROW],
    *[(dtype, torch.float32, {"stochastic_rounding": False}) for dtype in NARROW],
    (torch.float32, None, {"ema_decay": 0.9}),
    (torch.float64, None, {"ema_decay": 0.9, "state_dtype": INT8}),
    (BF16, None, {"master_weights": True}),
    (BF16, None, {"master_weights": True, "state_dtype": INT8}),
    (BF16, None, {"master_weights": True, "state_dtype": torch.float32}),
    (BF16, None, {"master_weights": True, "state_dtype": torch.float32, "ema_decay": 0.9}),
    (BF16, None, {"state_dtype": INT8}),
    (torch.float32, None, {"state_dtype": INT8}),
    (FP16, None, {"state_dtype": BF16}),
    (FP16, None, {"state_dtype": INT8, "skip_nonfinite": True}),
]


def digest(algorithm, device, dtype, grad_dtype, options):
    run = Run(algorithm, device)
    run.start(
        run.new_params(SHAPES + [(1,)] * (0 if options else 47), dtype, grad_dtype), **options
    )
    few = range(len(SHAPES), len(run.params))
    run.step()
    run.step(skip=few)
    run.step(layout=off_alignment, skip=few)
    return hashlib.sha256(repr(run.stored_bits()).encode()).hexdigest()


def digests(device, algorithms=ALGORITHMS):
    """Clipping is left out: each back end adds up the norm in an order of its own."""
    return {f"{a} {case}": digest(a, device, *case) for a in algorithms for case in CASES}


if __name__ == "__main__":
    print(json.dumps(digests(sys.argv[1], named(*sys.argv[2:]) or ALGORITHMS)))
