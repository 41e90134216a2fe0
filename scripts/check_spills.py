"""Compiles the CUDA kernels for each target, and fails if one with formats of its own spills.

    python scripts/check_spills.py [TARGET ...]

A target is a compute capability, such as 9.0. It needs nvcc, CMake, Ninja and pybind11, but no GPU.
The generic kernels may spill, and are only listed if they do.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pybind11

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import setup_toolchain  # noqa: E402

TARGETS = ["7.5", "8.0", "8.9", "9.0", "10.0", "12.0"]
USAGE = re.compile(
    r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", re.DOTALL
)


class Kernel(NamedTuple):
    symbol: str
    stack_bytes: int  # spills, and arrays that are not in registers
    registers: int


def output_of(command: list[str], **variables: str) -> str:
    # The tools that pip installs are on PATH only in an activated environment.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | variables | {"PATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def compile_for(target: str) -> str:
    """The compiler's report, from the project's own build."""
    nvcc = setup_toolchain.installed_nvcc() or setup_toolchain.Nvcc(setup_toolchain.PYPI_NVCC, None)
    definitions = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DFUSED_OPTIM_NVCC={nvcc.path()}",
        "-DCMAKE_CUDA_FLAGS=--resource-usage",
    ]
    variables = {"TORCH_CUDA_ARCH_LIST": target, "LIBRARY_PATH": nvcc.library_path()}
    with tempfile.TemporaryDirectory() as folder:
        output_of(["cmake", "-GNinja", f"-S{ROOT}", f"-B{folder}", *definitions], **variables)
        return output_of(["cmake", "--build", folder, "--target", "cuda_kernels"], **variables)


def passes(target: str, report: str) -> bool:
    kernels = [Kernel(name, int(stack), int(used)) for name, stack, used in USAGE.findall(report)]
    if not kernels:
        sys.exit(f"The compiler's report for {target} names no kernel:\n{report}")
    spilling = [kernel for kernel in kernels if kernel.stack_bytes]
    print(f"{target}: {len(spilling)} of {len(kernels)} kernels spill", flush=True)
    for symbol, stack_bytes, registers in spilling:
        name = output_of(["c++filt", "--no-params", symbol]).strip().replace("fused::", "")
        print(f"  {stack_bytes} bytes, with {registers} registers: {name}", flush=True)
    return all("Generic" in kernel.symbol for kernel in spilling)


if __name__ == "__main__":
    results = [passes(target, compile_for(target)) for target in sys.argv[1:] or TARGETS]
    sys.exit(not all(results))
