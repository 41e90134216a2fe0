"""What a failed launch says, with the error codes and texts of the real CUDA runtime."""

import subprocess

import pytest

import setup_toolchain
from tests.harness import cases
from tests.native import ROOT, run

NVCC = setup_toolchain.installed_nvcc()
PROGRAM = """
#include <iostream>
#include "cuda/errors.h"
int main(int, char** words) {
  std::cout << fused::cuda::launch_failure(cudaError_t(std::stoi(words[1])));
}
"""

pytestmark = pytest.mark.skipif(not NVCC, reason="needs nvcc")


@pytest.fixture(scope="module")
def message_for(tmp_path_factory):
    source = tmp_path_factory.mktemp("errors") / "main.cpp"
    source.write_text(PROGRAM)
    program = source.with_suffix("")
    command = [NVCC.path(), f"-I{ROOT}/csrc", source, "-o", program]
    run(command, env={"LIBRARY_PATH": NVCC.library_path()})
    return lambda code: subprocess.check_output([program, str(code)], text=True)


@cases(("code", "text"), [(710, "device-side assert triggered"), (700, "illegal memory access")])
def test_fault_of_an_earlier_kernel_is_not_blamed_on_the_build(message_for, code, text):
    message = message_for(code)
    assert text in message
    assert "earlier kernel" in message
    assert "CUDA_LAUNCH_BLOCKING=1" in message
    assert "fused_optim" not in message


def test_missing_target_points_to_the_build(message_for):
    message = message_for(209)
    assert "no kernel image" in message
    assert "`python -m fused_optim` shows what it was built for" in message


def test_other_errors_get_no_hint(message_for):
    assert message_for(2) == "fused_optim could not launch its CUDA kernel: out of memory."
