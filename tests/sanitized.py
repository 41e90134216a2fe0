"""Builds the native module under AddressSanitizer and UBSan, and runs Python on that build."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.native import build_module, run

FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"


@dataclass
class SanitizedBuild:
    folder: Path

    @classmethod
    def of(cls, source, name, **definitions):
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        return cls(build_module(source, name, FLAGS, **definitions))

    def python(self, *arguments):
        # The C++ library too, or the sanitizer finds no exceptions to intercept.
        names = ("libasan.so", "libstdc++.so")
        preloaded = [run(["g++", f"-print-file-name={name}"]).strip() for name in names]
        env = {
            "LD_PRELOAD": " ".join(preloaded),
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
            "PYTHONPATH": str(self.folder),
        }
        found = run([sys.executable, "-c", FIND_MODULE], env=env).strip()
        assert Path(found).parent == self.folder
        return run([sys.executable, *arguments], env=env)

    def pytest(self, *arguments):
        return self.python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *arguments)


FIND_MODULE = "import importlib.util as u; print(u.find_spec('_fused_optim').origin)"
