"""A stand-in for two GPUs: a CUDA build of torch keeps its `cuda` tensors in host memory, and
csrc/cuda runs on the host. docs/building.md says what that shows, and what it cannot.

runtime/   Takes the place of the CUDA runtime: devices, memory, streams and graphs
router/    Runs torch's CUDA operators with their CPU kernels; operators.py chooses which
shim/      Lets csrc/cuda compile for the host, and runs its grids
site/      Installs the router and profiler.py when a process imports torch
"""

import os

# The folder of its libraries, in a process that runs on the stand-in.
LIBRARIES = os.environ.get("FUSED_OPTIM_STAND_IN")
IS_ACTIVE = LIBRARIES is not None
