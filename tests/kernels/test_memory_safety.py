"""Runs the quick tier again, with the CPU back end under AddressSanitizer and UBSan."""

import pytest

import _fused_optim
from tests.native import ROOT
from tests.sanitized import SanitizedBuild

# These start other programs, or add no new call of the module.
LEFT_OUT = """
    building distributed experiments frameworks options/test_long_runs.py
"""


def cpu_sources():
    """Each instruction set takes minutes to compile, so one that cannot run here is left out."""
    sources = {path.stem: path for path in sorted(ROOT.glob("csrc/cpu/*.cpp"))}
    for name in {"avx2", "avx512"} - set(_fused_optim.instruction_sets()):
        sources[name] = ROOT / "tests" / "stand_in" / f"without_{name}.cpp"
    return ";".join(map(str, sources.values()))


@pytest.mark.sanitizer
def test_cpu_tests_pass_under_sanitizers():
    ignored = [f"--ignore=tests/{name}" for name in LEFT_OUT.split()]
    build = SanitizedBuild.of(ROOT, "sanitized", cpu_sources=cpu_sources())
    report = build.pytest("tests", "--quick", *ignored)
    assert " passed" in report
