"""Incremental builds of the native module for the tests, each in a folder of its own in build/."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parents[1]


def run(command, env=None):
    # The tools that pip installs are on PATH only in an activated environment.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path} | (env or {})
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout


def build_module(source, name, flags, **definitions):
    """Returns the folder that holds the module."""
    folder = ROOT / "build" / f"{name}-{sys.implementation.cache_tag}"
    definitions |= {
        "CMAKE_BUILD_TYPE": "Test",  # A type with no flags of its own.
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_CXX_FLAGS": flags,
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder / "module",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    defined = [f"-D{key}={value}" for key, value in definitions.items()]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two runs may start at once.
        run(["cmake", "-GNinja", "-S", source, "-B", folder, *defined])
        run(["cmake", "--build", folder, "--parallel", str(len(os.sched_getaffinity(0)))])
    return folder / "module"
