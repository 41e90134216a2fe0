"""Runs the CUDA source on the host, under sanitizers. This is no evidence about a real GPU."""

import json

import pytest

from tests.native import ROOT
from tests.sanitized import SanitizedBuild
from tests.sweep import digests

pytestmark = pytest.mark.sanitizer


@pytest.fixture(scope="module")
def emulation():
    return SanitizedBuild.of(ROOT / "tests" / "stand_in", "sanitized_cuda")


def test_every_kernel_gives_the_bits_of_the_cpu(emulation):
    assert json.loads(emulation.python("-m", "tests.sweep", "cpu")) == digests("cpu")


def test_kernels_layouts_and_launch_tables(emulation):
    files = [f"tests/kernels/test_{topic}.py" for topic in ("kernels", "layouts", "launch_tables")]
    files += ["tests/optimizers/test_grad_scaler.py", "tests/optimizers/test_lamb.py"]
    files += [f"tests/options/test_{topic}.py" for topic in ("clipping", "average", "state_dtype")]
    # The CUDA source has no use for the CPU's threads.
    report = emulation.pytest(*files, "--only=cpu", "-k", "not (thread or Timm)")
    assert " passed" in report
    assert "skipped" not in report
