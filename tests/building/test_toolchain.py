"""Which nvcc a build takes, on made-up machines."""

import shutil
import subprocess
import sys

import pytest

import setup_toolchain
from setup_toolchain import check_host_tools, choose_nvcc
from tests.building.test_build import program
from tests.harness import cases
from tests.native import ROOT


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(switch="", nvcc=None, driver=None):
        for name in ("CUDACXX", "CUDA_HOME", "CXX"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("FUSED_OPTIM_CUDA", switch)
        monkeypatch.setattr(setup_toolchain, "USUAL_CUDA_HOME", tmp_path)
        monkeypatch.setattr(setup_toolchain, "driver_version", lambda: driver)
        if nvcc:
            program(tmp_path / "nvcc", f"echo 'Cuda compilation tools, release {nvcc}, V1'")

    return make


@cases(
    ("switch", "nvcc", "driver", "expected"),
    [
        ("", None, None, None),
        ("", "11.8", None, None),
        ("", "12.4", None, "installed"),
        ("", "12.8", (12, 1), "installed"),
        ("", None, (13, 0), "PyPI"),
        ("", "11.8", (13, 1), "PyPI"),
        ("ON", None, None, "PyPI"),
        ("on", "13.0", None, "installed"),
        ("PYPI", "12.4", (12, 4), "PyPI"),
        ("OFF", "13.0", (13, 0), None),
        ("0", "13.0", None, None),
    ],
)
def test_choice_of_nvcc(machine, switch, nvcc, driver, expected):
    machine(switch, nvcc, driver)
    chosen = choose_nvcc()
    assert (chosen and ("installed" if chosen.installed_at else "PyPI")) == expected


@cases("nvcc", [None, "13.0"])
def test_old_driver_stops_the_build_with_advice(machine, nvcc):
    machine(nvcc=nvcc, driver=(12, 8))
    with pytest.raises(SystemExit, match=r"up to 12\.8.*for CUDA 13.*580.*FUSED_OPTIM_CUDA=OFF"):
        choose_nvcc()


@cases("nvcc", [None, "12.4"])
@cases("driver", [(11, 8), (12, 0)])
def test_driver_that_limits_arguments_to_4_kb_stops_the_build(machine, nvcc, driver):
    machine(nvcc=nvcc, driver=driver)
    with pytest.raises(SystemExit, match=r"4 KB.*CUDA 12\.1's driver.*530.*FUSED_OPTIM_CUDA=OFF"):
        choose_nvcc()


def test_cuda_home_comes_before_the_path(machine, monkeypatch, tmp_path):
    machine(nvcc="13.0")
    (tmp_path / "home" / "bin").mkdir(parents=True)
    program(tmp_path / "home" / "bin" / "nvcc", "echo release 12.6")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    assert choose_nvcc().version == (12, 6)


def test_compiler_that_is_named_is_not_replaced(machine, monkeypatch):
    machine("ON", nvcc="11.8")
    monkeypatch.setenv("CUDACXX", "nvcc")
    with pytest.raises(SystemExit, match="CUDACXX is nvcc, which is no nvcc of 12"):
        choose_nvcc()


def test_unknown_switch_is_named(machine):
    machine("MAYBE")
    with pytest.raises(SystemExit, match="must be AUTO, ON, OFF or PYPI, not MAYBE"):
        choose_nvcc()


def test_missing_compiler_is_named(machine):
    machine()
    with pytest.raises(SystemExit, match=r"was not found.*apt install g\+\+"):
        check_host_tools()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_driver_is_asked_for_its_version(tmp_path, monkeypatch):
    source = "int cuDriverGetVersion(int* version) { *version = 12080; return 0; }"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    ask = [sys.executable, "-c", "import setup_toolchain as t; print(t.driver_version())"]
    assert subprocess.check_output(ask, cwd=ROOT, text=True) == "(12, 8)\n"
