"""Chooses the compilers for setup.py, or says what is missing."""

import ctypes
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, int]

# Its nvcc and its driver lifted the limit of 4 KB on kernel arguments, which hold our tables.
OLDEST_CUDA = (12, 1)
PYPI_NVCC = (13, 0)
PYPI_TOOLKIT = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.0.2"
USUAL_CUDA_HOME = "/usr/local/cuda"
SYNONYMS = {"1": "ON", "TRUE": "ON", "YES": "ON", "0": "OFF", "FALSE": "OFF", "NO": "OFF"}


@dataclass(frozen=True)
class Nvcc:
    version: Version
    installed_at: str | None  # None for the one from PyPI

    def path(self) -> Path:
        if self.installed_at:
            return Path(self.installed_at)
        try:
            package = importlib.metadata.distribution("nvidia-cuda-nvcc")
        except importlib.metadata.PackageNotFoundError:
            sys.exit(
                f"There is no nvcc. Build with isolation, or run `pip install '{PYPI_TOOLKIT}'`, "
                "or set FUSED_OPTIM_CUDA=OFF to leave CUDA out."
            )
        return Path(str(package.locate_file(f"nvidia/cu{PYPI_NVCC[0]}/bin/nvcc")))

    def library_path(self) -> str:
        """For LIBRARY_PATH: nvcc names lib64, but the toolkit from PyPI has only lib."""
        folders = [os.environ.get("LIBRARY_PATH"), str(self.path().parents[1] / "lib")]
        return os.pathsep.join(filter(None, folders))


def choose_nvcc() -> Nvcc | None:
    """None for a build without CUDA."""
    given = os.environ.get("FUSED_OPTIM_CUDA", "").upper() or "AUTO"
    wanted = SYNONYMS.get(given, given)
    if wanted not in ("AUTO", "ON", "OFF", "PYPI"):
        sys.exit(f"FUSED_OPTIM_CUDA must be AUTO, ON, OFF or PYPI, not {given}.")
    if wanted == "OFF":
        return None
    from_pypi = Nvcc(PYPI_NVCC, None)
    if wanted == "PYPI":
        return from_pypi
    installed, driver = installed_nvcc(), driver_version()
    if not installed and (driver or wanted == "ON") and (named := os.environ.get("CUDACXX")):
        sys.exit(f"CUDACXX is {named}, which is no nvcc of 12.1 or newer. Correct it, or unset it.")
    if driver is None:
        return installed or (from_pypi if wanted == "ON" else None)
    if driver < OLDEST_CUDA:
        sys.exit(
            f"The NVIDIA driver runs CUDA up to {driver[0]}.{driver[1]}, but the kernels take more "
            "than 4 KB of arguments, which needs CUDA 12.1's driver. Update it to 530 or newer, or "
            "set FUSED_OPTIM_CUDA=OFF to leave CUDA out."
        )
    nvcc = installed or from_pypi
    if driver[0] < nvcc.version[0]:
        sys.exit(
            f"The NVIDIA driver runs CUDA up to {driver[0]}.{driver[1]}, but "
            f"{nvcc.installed_at or 'the nvcc from PyPI'} builds for CUDA {nvcc.version[0]}. "
            "Update the driver (CUDA 13 needs 580 or newer), or install a CUDA toolkit that it "
            "runs, 12.1 or newer, and set CUDA_HOME to that. FUSED_OPTIM_CUDA=OFF leaves CUDA out."
        )
    return nvcc


def installed_nvcc() -> Nvcc | None:
    candidates = ["nvcc", f"{USUAL_CUDA_HOME}/bin/nvcc"]
    if home := os.environ.get("CUDA_HOME"):
        candidates.insert(0, f"{home}/bin/nvcc")
    if named := os.environ.get("CUDACXX"):
        candidates = [named]
    for path in filter(None, map(shutil.which, candidates)):
        banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        release = re.search(r"release (\d+)\.(\d+)", banner)
        if release and (version := (int(release[1]), int(release[2]))) >= OLDEST_CUDA:
            return Nvcc(version, path)
    return None


def driver_version() -> Version | None:
    """The newest CUDA that the NVIDIA driver runs, if there is a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def check_host_tools() -> None:
    named = os.environ.get("CXX", "").split()[:1]
    if not any(map(shutil.which, named or ["c++", "g++", "clang++"])):
        sys.exit(
            f"The C++ compiler {' '.join(named) or 'g++ or clang++'} was not found. Install one "
            "(`apt install g++`, `dnf install gcc-c++`), or set CXX to its path."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit(
            "Python's headers were not found. Install them "
            "(`apt install python3-dev`, `dnf install python3-devel`)."
        )
