import subprocess
import sys

import pytest

import fused_optim
from fused_optim._diagnostics import self_check
from fused_optim._diagnostics.suite import ALGORITHMS, OUTSIDERS


@pytest.mark.slow
def test_reports_the_build_and_every_algorithm():
    done = subprocess.run([sys.executable, "-m", "fused_optim"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in ("Instruction set", "Threads", "CUDA targets", "GPU", "All agree"):
        assert expected in done.stdout
    assert all(f"ok   {name} " in done.stdout for name in ALGORITHMS | OUTSIDERS)


def test_fails_when_an_optimizer_disagrees(monkeypatch, capsys):
    class SlightlyOff(fused_optim.Adamax):
        def __init__(self, params):
            super().__init__(params, lr=2.002e-3)

    monkeypatch.setattr(fused_optim, "Adamax", SlightlyOff)
    monkeypatch.setattr(sys, "argv", ["fused_optim"])
    assert self_check.main() == 1
    assert "FAIL Adamax" in capsys.readouterr().out
