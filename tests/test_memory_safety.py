"""Runs the quick tier again, with the CPU back end under AddressSanitizer and UBSan."""

import pytest

from tests.native import ROOT
from tests.sanitized import SanitizedBuild

# These start other programs, or add no new call of the module.
LEFT_OUT = """
    distributed experiments frameworks test_build.py test_toolchain.py additions/test_long_runs.py
"""


@pytest.mark.sanitizer
def test_cpu_tests_pass_under_sanitizers():
    ignored = [f"--ignore=tests/{name}" for name in LEFT_OUT.split()]
    report = SanitizedBuild.of(ROOT, "sanitized").pytest("tests", "--quick", *ignored)
    assert " passed" in report
