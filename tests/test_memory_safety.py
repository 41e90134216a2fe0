"""Runs the tests of the CPU back end again, under AddressSanitizer and UBSan."""

import shutil

import pytest

from tests.native import ROOT
from tests.sanitized import SanitizedBuild

# These start other builds or processes, or repeat the same calls for a long time.
LEFT_OUT = """
    distributed experiments frameworks test_build.py test_compile.py test_cuda_machine_code.py
    test_cuda_on_host.py test_docs.py test_huge.py test_memory_safety.py test_resume.py
    test_self_check.py test_soak.py test_toolchain.py additions/test_long_runs.py
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_cpu_tests_pass_under_sanitizers():
    ignored = [f"--ignore=tests/{name}" for name in LEFT_OUT.split()]
    report = SanitizedBuild.of(ROOT, "sanitized").pytest("tests", "-m", "not cuda", *ignored)
    assert " passed" in report
