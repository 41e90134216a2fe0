"""The choice of CUDA targets, and what the CPU kernels were compiled to."""

import platform
import re
import shutil
import subprocess

import pytest

import _fused_optim
from scripts import check_spills
from tests.harness import cases
from tests.native import ROOT, run

DEFAULT = "75-real;80-real;90-real;90-virtual"


def program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def choose(tmp_path):
    def targets(arch_list="", nvidia_smi="exit 9"):
        program(tmp_path / "nvidia-smi", nvidia_smi)
        program(tmp_path / "nvcc", r"printf 'sm_61\nsm_75\nsm_80\nsm_86\nsm_90\nsm_120\n'")
        script = tmp_path / "choose.cmake"
        script.write_text(f"""
            cmake_minimum_required(VERSION 3.25)
            set(ENV{{PATH}} "{tmp_path}:$ENV{{PATH}}")
            include({ROOT}/cmake/cuda_targets.cmake)
            choose_cuda_architectures({tmp_path}/nvcc chosen)
            message(STATUS "${{chosen}}")
        """)
        return run(["cmake", "-P", script], env={"TORCH_CUDA_ARCH_LIST": arch_list}).strip("-\n ")

    return targets


@cases(
    ("arch_list", "expected"),
    [
        ("9.0", "90-real;90-virtual"),
        ("12.0;8.0+PTX", "80-real;120-real;120-virtual"),
        ("8.6 9.0a 9.0", "86-real;90-real;90-virtual"),
        ("Ampere", "80-real;86-real;86-virtual"),
    ],
)
def test_torch_cuda_arch_list_comes_first(choose, arch_list, expected):
    assert choose(arch_list, nvidia_smi="echo 7.5") == expected


def test_then_the_visible_gpus(choose):
    assert choose(nvidia_smi=r"printf '12.0\n8.6\n8.6\n'") == "86-real;120-real;120-virtual"


@cases("nvidia_smi", ["exit 9", "echo 99.0"])
def test_then_a_default_list(choose, nvidia_smi):
    assert choose(nvidia_smi=nvidia_smi) == DEFAULT


def test_a_gpu_older_than_every_target_stops_the_build(choose):
    with pytest.raises(AssertionError, match=r"too\s+new\s+for\s+a\s+GPU"):
        choose(nvidia_smi="echo 7.0")
    assert choose(nvidia_smi=r"printf '6.1\n9.0\n'") == "90-real;90-virtual"


@cases("arch_list", ["", "6.1 8.0", "5.0;6.0+PTX;8.0", "Pascal;8.0"])
def test_a_card_below_7_0_is_left_out_even_if_nvcc_knows_it(choose, arch_list):
    assert choose(arch_list, nvidia_smi=r"printf '6.1\n8.0\n'") == "80-real;80-virtual"


@cases(("arch_list", "remedy"), [("", "FUSED_OPTIM_CUDA=OFF"), ("6.1", "TORCH_CUDA_ARCH_LIST")])
def test_only_cards_below_7_0_stop_the_build_with_the_reason(choose, arch_list, remedy):
    with pytest.raises(AssertionError) as raised:
        choose(arch_list, nvidia_smi="echo 6.1")
    message = " ".join(str(raised.value).split())
    assert re.search(rf"6\.1 is too old: .* 4 KB .* needs 7\.0.*{remedy}", message)
    assert "CUDA 12" not in message


def test_a_target_that_is_none_is_named(choose):
    with pytest.raises(AssertionError, match="'sm_90' is no compute capability"):
        choose("sm_90")


@cases(
    ("symbol", "stack_bytes", "passes"),
    [("_Z5Fixedv", 0, True), ("_Z5Fixedv", 8, False), ("_Z7Genericv", 8, True)],
)
def test_spill_check_fails_on_kernels_with_formats_of_their_own(symbol, stack_bytes, passes):
    report = f"""
        ptxas info    : Compiling entry function '{symbol}' for 'sm_90'
        ptxas info    : Function properties for {symbol}
            {stack_bytes} bytes stack frame, {stack_bytes} bytes spill stores, 0 bytes spill loads
        ptxas info    : Used 64 registers, used 1 barriers, 52 bytes smem
    """
    assert check_spills.passes("9.0", report) == passes


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86-64 and objdump"
)
def test_every_x86_kernel_is_vectorised():
    command = [
        "objdump",
        "--disassemble",
        "--demangle",
        "--no-show-raw-insn",
        _fused_optim.__file__,
    ]
    functions = subprocess.check_output(command, text=True).split("\n\n")
    kernels = [
        code for code in functions if re.match(r"\S+ <.*::run<&\(?void .*update_slice<", code)
    ]
    kernels = [code for code in kernels if "[clone .cold" not in code.partition("\n")[0]]
    widest = [max(re.findall(r"mulp[sd] .*%([xyz])mm", code), default="") for code in kernels]
    assert widest.count("x") == widest.count("y") == widest.count("z") == len(kernels) / 3 > 0
    assert not [code[:200] for code in kernels if re.search("(sqrt|div)ss", code)]
