"""Builds the native module with CMake, which holds the one definition of the build."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent
sys.path.insert(0, str(SOURCE))

import setup_toolchain  # noqa: E402

NVCC = setup_toolchain.choose_nvcc()


def copy_of_pybind11(folder: Path) -> Path:
    """Each isolated build has pybind11 at a new path, and that would recompile everything."""
    package = Path(pybind11.__file__).parent
    copy = folder / f"pybind11-{pybind11.__version__}"
    if not copy.exists():
        shutil.copytree(package, copy)
    return copy / Path(pybind11.get_cmake_dir()).resolve().relative_to(package.resolve())


def have_changed(definitions: list[str], folder: Path) -> bool:
    """Since the last build in `folder`. CMake's cache would keep the old compilers and flags."""
    variables = ("CXX", "CXXFLAGS", "CUDAFLAGS", "CUDAHOSTCXX", "LDFLAGS")
    settings = repr([definitions, *map(os.environ.get, variables)])
    record = folder / "settings.txt"
    changed = record.exists() and record.read_text() != settings
    record.write_text(settings)
    return changed


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        setup_toolchain.check_host_tools()
        nvcc, environment = NVCC and NVCC.path(), dict(os.environ)
        print(f"CUDA kernels: built by {nvcc}" if nvcc else "CUDA kernels: left out", flush=True)
        if NVCC:
            environment["LIBRARY_PATH"] = NVCC.library_path()
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(os.environ.get("FUSED_OPTIM_BUILD_DIR") or temporary).resolve()
            definitions = [
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={destination}",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={copy_of_pybind11(folder)}",
                f"-DFUSED_OPTIM_NVCC={nvcc or ''}",
                *shlex.split(os.environ.get("CMAKE_ARGS", "")),
            ]
            configure = ["-GNinja", f"-S{SOURCE}", f"-B{folder}", *definitions]
            if have_changed(definitions, folder):
                configure.append("--fresh")
            # The cache would name the Ninja of an isolated environment that pip has deleted.
            configure.append("-UCMAKE_MAKE_PROGRAM")
            for arguments in (configure, ["--build", str(folder)]):
                subprocess.run(["cmake", *arguments], env=environment, check=True)


setup(
    ext_modules=[Extension("_fused_optim", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    # pip and uv add these to the isolated environment of the build.
    setup_requires=[setup_toolchain.PYPI_TOOLKIT] if NVCC and not NVCC.installed_at else [],
)
