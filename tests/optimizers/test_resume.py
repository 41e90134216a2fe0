"""N steps, a save, and N more steps in a new process equal 2N steps, bit for bit."""

import functools
import itertools
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.algorithms import ALGORITHMS
from tests.fixtures.formats import FORMATS, Format
from tests.harness import Run, cases

ROOT = Path(__file__).resolve().parents[2]
STEPS = 3
EVERY_FORMAT = [
    *FORMATS,
    Format("complex32", torch.complex32),
    Format("complex128", torch.complex128),
]
CASES = list(itertools.product(ALGORITHMS, EVERY_FORMAT))

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")


def in_two_groups(params):
    return [{"params": params[:1]}, {"params": params[1:], "lr": 0.02}]


def first_half(algorithm, state_format, device):
    run = Run(algorithm, device)
    run.start(in_two_groups(run.new_params(dtype=state_format.dtype)), **state_format.options)
    run.step(skip=[1])  # so that the step counts differ
    run.step(STEPS - 1)
    return run


def save(run):
    weights = [p.detach() for p in run.params]
    return {"weights": weights, "optimizer": run.opt.state_dict(), "rng": run.rng.get_state()}


def second_half(algorithm, state_format, device, saved):
    run = Run(algorithm, device)
    params = [nn.Parameter(weights.to(device)) for weights in saved["weights"]]
    run.resume(in_two_groups(params), saved["optimizer"], **state_format.options)
    run.rng.set_state(saved["rng"])
    run.step(STEPS)
    return run.stored_bits()


def resume_every_case(folder, device):
    saves = torch.load(Path(folder, "saved.pt"), map_location="cpu", weights_only=True)
    results = [second_half(*case, device, saved) for case, saved in zip(CASES, saves, strict=True)]
    Path(folder, "results").write_bytes(pickle.dumps(results))


@functools.cache
def results_of_a_new_process(device):
    with tempfile.TemporaryDirectory() as folder:
        torch.save([save(first_half(*case, device)) for case in CASES], Path(folder, "saved.pt"))
        subprocess.run([sys.executable, "-m", __name__, folder, device], cwd=ROOT, check=True)
        return pickle.loads(Path(folder, "results").read_bytes())


@pytest.mark.slow
@cases("state_format", EVERY_FORMAT)
def test_run_resumed_in_a_new_process_is_bit_identical(algorithm, state_format, device):
    straight = first_half(algorithm, state_format, device)
    halfway = straight.stored_bits()
    straight.step(STEPS)
    resumed = results_of_a_new_process(device.type)[CASES.index((algorithm, state_format))]
    assert resumed == straight.stored_bits() != halfway


if __name__ == "__main__":
    resume_every_case(*sys.argv[1:])
