"""What the stand-in needs. As a program, this says what is missing and then fails."""

import importlib.util
import runpy
import shutil
import sys
from pathlib import Path

# Found without an import, which takes seconds.
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def missing():
    version = runpy.run_path(TORCH / "version.py")
    if not (version["cuda"] or "").startswith("13."):
        return f"The stand-in GPU needs a build of torch for CUDA 13, not {version['__version__']}."
    return None if shutil.which("g++") else "The stand-in GPU needs g++."


if __name__ == "__main__" and (reason := missing()):
    print(reason)
    sys.exit(1)
