"""Builds the stand-in, and runs Python on it with the arguments given."""

import os
import sys
from pathlib import Path

from tests.native import ROOT, build_module
from tests.stand_in.requirements import TORCH, missing

HERE = Path(__file__).resolve().parent


def prepend(variable, *paths):
    entries = [*map(str, paths), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, entries))


if reason := missing():
    sys.exit(reason)
libraries = build_module(HERE, "stand_in", "-O1", TORCH_DIR=TORCH)
prepend("LD_PRELOAD", libraries / "libcuda.so.1")
prepend("PYTHONPATH", HERE / "site", libraries, ROOT)
os.environ["FUSED_OPTIM_STAND_IN"] = str(libraries)
os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # Some of torch's operators would use Triton.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
