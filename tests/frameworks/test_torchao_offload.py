"""torchao's CPUOffloadOptimizer, which makes an optimizer for a host copy of each tensor."""

import pytest
import torch
from torch import nn

import fused_optim
from tests.explained import assert_on_the_kernels
from tests.harness import cases

torchao_optim = pytest.importorskip("torchao.optim")

pytestmark = pytest.mark.cuda


def new_model(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 4)).to("cuda", dtype)


def offloaded(model, **options):
    return torchao_optim.CPUOffloadOptimizer(
        model.parameters(), fused_optim.AdamW, offload_gradients=True, **options
    )


def train(model, opt, steps):
    inputs = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).to(model[0].weight)
    for _ in range(steps):
        model(inputs).float().square().mean().backward()
        opt.step()
        opt.zero_grad()
    return list(model.parameters())


@cases(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"master_weights": True, "state_dtype": "int8"}),
    ],
)
def test_offloaded_and_resumed_run_is_the_ordinary_one(dtype, options):
    model = new_model(dtype)
    want = train(model, fused_optim.AdamW(model.parameters(), **options), 4)
    model = new_model(dtype)
    train(model, opt := offloaded(model, **options), 2)
    resumed = new_model(dtype)
    resumed.load_state_dict(model.state_dict())
    (resumed_opt := offloaded(resumed, **options)).load_state_dict(opt.state_dict())
    torch.testing.assert_close(train(resumed, resumed_opt, 2), want)
    (on_the_host,) = resumed_opt.optim_dict.values()
    assert_on_the_kernels(on_the_host)


@cases("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}, {"ema_decay": 0.9}])
def test_options_that_need_the_whole_model_are_refused(options):
    with pytest.raises(ValueError, match=r"CPUOffloadOptimizer.*CPUOffloadPolicy"):
        offloaded(new_model(), **options)


def test_step_in_backward_is_refused():
    with pytest.raises(TypeError, match="CPUOffloadOptimizer"):
        fused_optim.step_in_backward(offloaded(new_model()))
