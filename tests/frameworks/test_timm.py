"""timm's optimizer factory, with our classes in its registry."""

import pytest
import torch

import fused_optim
from tests.explained import assert_on_the_kernels
from tests.harness import cases

timm = pytest.importorskip("timm")

from timm.optim import create_optimizer_v2  # noqa: E402
from timm.scheduler import CosineLRScheduler  # noqa: E402

from fused_optim.integrations.timm import register  # noqa: E402

IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def trained(name, **options):
    register()
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(8, 4, num_classes=4, embed_dim=8, depth=2, num_heads=1)
    settings = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4, "betas": (0.8, 0.9), "momentum": 0.7}
    opt = create_optimizer_v2(model, name, layer_decay=0.5, **settings, **options)
    scheduler = CosineLRScheduler(opt, t_initial=8)  # which applies each layer's scale
    for step in range(7):
        scheduler.step(step)
        opt.zero_grad()
        torch.nn.functional.cross_entropy(model(IMAGES), torch.arange(4)).backward()
        opt.step()
    return model, opt


@cases("prefix", ["", "lookahead_"])
@cases(
    "name",
    ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Lamb", "NAdam", "RAdam", "RMSprop"],
)
def test_follows_the_class_that_it_replaces_with_layer_decay(name, prefix):
    (model, opt), (want, _) = trained(f"{prefix}fused_optim.{name}"), trained(prefix + name)
    torch.testing.assert_close(model.state_dict(), want.state_dict(), rtol=0, atol=1e-5)
    assert len({group["lr"] for group in opt.param_groups}) == 4
    opt = getattr(opt, "_base_optimizer", opt)
    assert type(opt) is getattr(fused_optim, name)
    assert_on_the_kernels(opt)


def test_added_options_pass_through():
    _, opt = trained("fused_optim.AdamW", max_grad_norm=0.1, foreach=True)
    assert opt.grad_norm > 0
    assert timm.optim.get_optimizer_class("fused_optim.AdamW") is fused_optim.AdamW
