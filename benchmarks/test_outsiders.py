"""The classes that replace another package's."""

import pytest

import fused_optim
from benchmarks.contenders import DEFAULT, OURS
from benchmarks.models import parameters


@pytest.mark.parametrize("model", ["logreg", "mlp", "lora", "resnet50", "gpt2"])
def test_lamb(compare, device, model, shapes):
    theirs, params = pytest.importorskip("timm.optim").Lamb, parameters(shapes, device)
    calls = {
        OURS: fused_optim.Lamb(params).step,
        DEFAULT: theirs(params).step,
        "single tensor": theirs(params, foreach=False).step,
    }
    compare("Lamb against timm's", ("Lamb", model), calls, params=params)
