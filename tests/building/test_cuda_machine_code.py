"""What the compiled CUDA kernels show without a GPU."""

import functools
import itertools
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

import _fused_optim

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not _fused_optim.cuda_targets, reason="built without CUDA"),
]

DOUBLE_PRECISION = re.compile(r"\bD(ADD|MUL|FMA|SETP|MNMX)\b|\.F64|64H")


def cuobjdump(*arguments):
    from_pypi = Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin")
    path = os.pathsep.join([*map(str, from_pypi), os.environ["PATH"]])
    program = shutil.which("cuobjdump", path=path)
    assert program, "cuobjdump is missing: install the project's test extra"
    command = [program, *arguments, _fused_optim.__file__]
    return subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)


@pytest.fixture(scope="module")
def kernels():
    """The instructions of each update kernel by address, for the newest target."""
    target = _fused_optim.cuda_targets.split()[-2]
    found = {}
    for text in cuobjdump("-sass", "-arch", target).split("Function : ")[1:]:
        if "update_kernel" in (name := text.split()[0]):
            lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)
            found[name] = {int(address, 16): instruction for address, instruction in lines}
    return found


def per_element(code):
    """The loop that follows the barrier, with the subroutines that it calls."""
    barrier = next(at for at, instruction in code.items() if "BAR." in instruction)
    last_store = max(at for at, instruction in code.items() if "STG" in instruction)
    loop = [instruction for at, instruction in code.items() if barrier < at <= last_store]
    for target in set(re.findall(r"CALL\S* .*?0x([0-9a-f]+)", "\n".join(loop))):
        start = int(target, 16)
        end = next(at for at, instruction in code.items() if at >= start and "RET" in instruction)
        loop += [instruction for at, instruction in code.items() if start <= at <= end]
    return "\n".join(loop)


FORMATS = ["float32", "float64", "bfloat16", "float16", "int8"]  # as in csrc/formats/formats.h
OPTIONS = ["", "master", "average"]  # as in csrc/core/dispatch.h


class Kernel(NamedTuple):
    rule: str
    kept: int
    is_double: bool
    formats: tuple[str, str, str] | None  # of parameter and state, and the option; None if generic


@functools.cache
def described(symbol):
    name = subprocess.check_output(["c++filt", symbol], text=True).replace("fused::", "")
    rule, kept, real = re.search(r"Update<(\w+), (\d+)u, (\w+)>", name).groups()
    fixed = re.search(r"Fixed<\(Format\)(\d), \(Format\)(\d), \(Option\)(\d)>", name)
    formats = fixed and (FORMATS[int(fixed[1])], FORMATS[int(fixed[2])], OPTIONS[int(fixed[3])])
    return Kernel(rule, int(kept), real == "double", formats)


def formats_of(rule, kernels):
    return {kernel.formats for kernel in map(described, kernels) if kernel.rule == rule}


def test_a_rule_that_the_table_does_not_name_gets_the_fewest_kernels(kernels):
    plain = [(dtype, dtype, "") for dtype in ("float32", "bfloat16")]
    assert formats_of("Radam", kernels) == {*plain, None}
    # Two sizes of launch table for each of those, and the generic kernel in float and in double.
    assert sum(described(symbol).rule == "Radam" for symbol in kernels) == 6


def test_adam_has_kernels_of_its_own_for_master_bits(kernels):
    wanted = {("bfloat16", state, "master") for state in ("float32", "bfloat16", "int8")}
    assert wanted <= formats_of("Adam", kernels)


def test_ptx_is_included_for_newer_cards():
    assert _fused_optim.cuda_targets.split()[-1].startswith("compute_")
    assert ".ptx" in cuobjdump("--list-ptx")


def test_every_array_moves_as_a_vector(kernels):
    for name, code in kernels.items():
        loop = per_element(code)
        kernel = described(name)
        arrays = 2 + kernel.kept.bit_count()
        for access in ("LDG", "STG"):
            widths = re.findall(rf"{access}\.E\S*\.(64|128)\b", loop)
            assert "128" in widths, name
            # Beside a wider array, a narrow one has as many elements in fewer bits.
            mixed = not kernel.formats or kernel.formats[0] != kernel.formats[1]
            assert len(widths) >= 2 if mixed else widths.count("128") >= arrays, name


def test_no_vector_load_is_unpacked_before_the_next_one_starts(kernels):
    """That would make the loads of a packet wait for each other."""
    for name, code in kernels.items():
        lines = per_element(code).splitlines()
        for load, following in itertools.pairwise(lines):
            if found := re.search(r"LDG\S*\.128 R(\d+)", load):
                loaded = {f"R{int(found[1]) + word}" for word in range(4)}
                read = set(re.findall(r"\bR\d+", following)[1:])
                assert not described(name).formats or not loaded & read, name


def test_nothing_spills_or_lives_in_local_memory(kernels):
    usage = re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("--dump-resource-usage"))
    assert len(usage) >= len(kernels)
    assert set(usage) == {("0", "0")}


def test_only_float64_kernels_do_double_arithmetic_per_element(kernels):
    for name, code in kernels.items():
        assert bool(DOUBLE_PRECISION.search(per_element(code))) == described(name).is_double, name
