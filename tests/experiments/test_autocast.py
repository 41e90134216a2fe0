import pytest
import torch

from reproduce import hardware
from reproduce.experiments import SECTION_6
from reproduce.training import Training
from tests.harness import cases


@cases("name", [experiment.name for experiment in SECTION_6 if experiment.autocast])
def test_step_is_in_bfloat16_and_close_to_float32(device, name):
    method = next(e for e in SECTION_6 if e.name == name).methods[0]
    inputs = torch.rand(2, *[3, 32, 32] if name == "convnet" else [784], device=device)
    batch = torch.arange(2, device=device)
    costs = []
    for autocast in (False, True):
        training = Training(method, 0, inputs, batch, autocast)
        costs.append(training.step(batch))
        assert {param.grad.dtype for param in training.model.parameters()} == {torch.float32}
    assert costs[1].dtype == torch.float32
    assert costs[1] != costs[0]
    assert costs[1].item() == pytest.approx(costs[0].item(), rel=0.01)


@cases(("feature", "expected"), [("avx512_f", False), ("avx512_bf16", True), ("amx_bf16", True)])
def test_processor_needs_bfloat16_units(monkeypatch, feature, expected):
    assert "architecture" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": False, feature: True})
    assert hardware.has_bfloat16_units(torch.device("cpu")) == expected
