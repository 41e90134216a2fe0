"""What was built, and what is in use."""

import platform
from pathlib import Path

import torch

import _fused_optim
import fused_optim


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def gpus() -> list[str]:
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in found]


def describe() -> dict[str, str]:
    available = ", ".join(_fused_optim.instruction_sets())
    return {
        "fused_optim": f"{fused_optim.__version__}, built with {_fused_optim.compiler}",
        "torch": f"{torch.__version__}, on Python {platform.python_version()}",
        "Processor": processor(),
        "Instruction set": f"{_fused_optim.instruction_set()} (available: {available})",
        "Threads": str(torch.get_num_threads()),
        "CUDA targets": _fused_optim.cuda_targets or "none: built without CUDA",
        "GPU": ", ".join(gpus()) if torch.cuda.is_available() else "none",
    }
