"""Builds the stand-in, and gives the environment that puts a process on it."""

import importlib.util
import os
import shutil
from pathlib import Path

from tests.native import ROOT, build_module

HERE = Path(__file__).resolve().parent
# Found without an import, which takes seconds.
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def why_unavailable():
    if not (TORCH / "lib" / "libc10_cuda.so").exists():
        return "needs a CUDA build of torch, and this is a CPU build"
    if "cuda: Optional[str] = '13." not in (TORCH / "version.py").read_text():
        return "needs a build of torch for CUDA 13"
    return None if shutil.which("g++") else "needs g++"


def prepended(variable, *paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def environment():
    folder = build_module(HERE, "stand_in", "-O1", TORCH_DIR=TORCH)
    return {
        "LD_PRELOAD": prepended("LD_PRELOAD", folder / "libcuda.so.1"),
        "PYTHONPATH": prepended("PYTHONPATH", HERE / "site", folder, ROOT),
        "FUSED_OPTIM_STAND_IN": str(folder),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Some of torch's operators would use Triton.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
