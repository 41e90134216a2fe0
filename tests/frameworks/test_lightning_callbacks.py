"""Our callbacks for Lightning."""

import functools
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fused_optim
from fused_optim._gradients.spent import is_spent
from tests.distributed.conftest import ranks  # noqa: F401
from tests.harness import cases
from tests.regression import batches, loss_of

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint  # noqa: E402

from fused_optim.integrations.lightning import EMA, StepInBackward  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory"),
]


class Net(lightning.LightningModule):
    def __init__(self, kind=fused_optim.AdamW, **options):
        super().__init__()
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)
        )
        self.build = functools.partial(kind, lr=0.02, eps=1e-3, **options)
        self.losses, self.scores, self.history = [], [], []

    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        self.losses.append(loss.item())
        return loss

    def on_train_batch_end(self, *_):
        if len(self.history) < self.trainer.global_step:
            self.history.append(floats_of(self))

    def validation_step(self, batch):
        self.log("score", loss_of(self.model, batch))

    def on_validation_end(self):
        self.scores.append(self.trainer.callback_metrics["score"].item())

    def configure_optimizers(self):
        return self.build(self.parameters())


class TwoOptimizers(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for opt in self.optimizers():
            opt.step()
            opt.zero_grad()

    def configure_optimizers(self):
        return [self.build(part.parameters()) for part in (self.model[:2], self.model[2:])]


def floats_of(module):
    entries = module.state_dict().items()
    return {key: value.to("cpu", copy=True) for key, value in entries if value.is_floating_point()}


def average_of(history, decay):
    shares = torch.tensor([decay**age for age in reversed(range(len(history)))])
    return {
        key: sum(
            share * one[key] for share, one in zip(shares / shares.sum(), history, strict=True)
        )
        for key in history[0]
    }


def data():
    return DataLoader(batches(), batch_size=None)


def quiet_trainer(folder, *callbacks, **settings):
    return lightning.Trainer(
        callbacks=list(callbacks),
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=any(isinstance(one, ModelCheckpoint) for one in callbacks),
        enable_model_summary=False,
        enable_progress_bar=False,
        **{"accelerator": "cpu", "devices": 1, "max_epochs": 2} | settings,
    )


@pytest.fixture
def new_trainer(tmp_path):
    return functools.partial(quiet_trainer, tmp_path)


@pytest.fixture
def fit(new_trainer):
    def fit(module, *callbacks, ckpt_path=None, **settings):
        new_trainer(*callbacks, **settings).fit(module, data(), data(), ckpt_path=ckpt_path)
        return module

    return fit


@cases(("module", "accumulation"), [(Net, 1), (Net, 3), (TwoOptimizers, 1)])
def test_training_is_unchanged_and_ends_on_the_average(fit, device, module, accumulation):
    fit = functools.partial(fit, accelerator=device.type, accumulate_grad_batches=accumulation)
    got, plain = fit(module(), EMA(0.8)), fit(module())
    assert got.losses == plain.losses
    torch.testing.assert_close(floats_of(got), average_of(plain.history, 0.8))


def test_scores_and_weights_are_those_of_lightnings_own(fit):
    # Theirs starts from the first weights, which after 24 steps have a share of 0.5**23.
    fit = functools.partial(fit, max_epochs=3)
    got, want = fit(Net(), EMA(0.5)), fit(Net(torch.optim.AdamW), EMAWeightAveraging(decay=0.5))
    assert got.scores[-1] == pytest.approx(want.scores[-1], rel=1e-4)
    torch.testing.assert_close(floats_of(got), floats_of(want), rtol=0, atol=1e-5)


def test_the_optimizers_decay_holds_and_buffers_can_stay_live(fit):
    got = fit(Net(ema_decay=0.8), EMA(use_buffers=False))
    live_buffers = {key: value for key, value in got.history[-1].items() if "running" in key}
    torch.testing.assert_close(floats_of(got), average_of(got.history, 0.8) | live_buffers)


def test_clipping_in_the_step_is_lightnings_clipping(fit):
    fit = functools.partial(fit, accumulate_grad_batches=3)
    got = fit(Net(max_grad_norm=0.1, skip_nonfinite=True), EMA(0.8))
    want = fit(Net(), EMA(0.8), gradient_clip_val=0.1)
    torch.testing.assert_close(floats_of(got), floats_of(want))
    assert got.losses != pytest.approx(fit(Net()).losses, rel=1e-3)


@cases("save_weights_only", [False, True])
@cases("val_check_interval", [None, 3])
def test_best_checkpoint_holds_the_weights_that_were_scored(
    fit, new_trainer, save_weights_only, val_check_interval
):
    # The worst score, so that the choice is not the last checkpoint.
    best = ModelCheckpoint(monitor="score", mode="max", save_weights_only=save_weights_only)
    trained = fit(Net(), best, EMA(0.8), val_check_interval=val_check_interval)
    assert best.best_model_score > trained.scores[-1]
    for callbacks in ([], [EMA()]):
        (scores,) = new_trainer(*callbacks).validate(Net(), data(), ckpt_path=best.best_model_path)
        assert scores["score"] == best.best_model_score
    step = torch.load(best.best_model_path)["global_step"]
    loaded = Net.load_from_checkpoint(best.best_model_path)
    torch.testing.assert_close(floats_of(loaded), average_of(trained.history[:step], 0.8))


@cases("after_fit", [False, True])
@cases(
    ("precision", "options"),
    [("32-true", {}), ("bf16-true", {"master_weights": True, "state_dtype": "int8"})],
)
def test_resumes_bit_for_bit(fit, tmp_path, after_fit, precision, options):
    fit, path = functools.partial(fit, precision=precision), tmp_path / "halfway.ckpt"
    saver = ModelCheckpoint(tmp_path, "halfway")
    stopped = fit(Net(**options), EMA(0.8), saver, max_epochs=1)
    if after_fit:
        stopped.trainer.save_checkpoint(path)
    straight, resumed = fit(Net(**options), EMA(0.8)), fit(Net(**options), EMA(0.8), ckpt_path=path)
    assert stopped.losses + resumed.losses == straight.losses
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)


def test_resumes_the_live_weights_of_lightnings_own(fit, tmp_path):
    saver = ModelCheckpoint(tmp_path, "theirs")
    stopped = fit(Net(torch.optim.AdamW), EMAWeightAveraging(), saver, max_epochs=1)
    resumed = fit(Net(), EMA(0.8), ckpt_path=saver.best_model_path)
    assert stopped.losses + resumed.losses == pytest.approx(fit(Net()).losses, rel=1e-4)


def test_failure_in_validation_leaves_the_live_weights_and_a_sound_checkpoint(fit, tmp_path):
    class Fails(Net):
        def validation_step(self, batch):
            raise ZeroDivisionError

    saver = ModelCheckpoint(tmp_path, save_on_exception=True)
    with pytest.raises(ZeroDivisionError):
        fit(module := Fails(), saver, EMA(0.8), num_sanity_val_steps=0)
    torch.testing.assert_close(floats_of(module), module.history[-1], rtol=0, atol=0)
    (saved,) = map(torch.load, tmp_path.glob("*.ckpt"))
    torch.testing.assert_close(saved["current_model_state"], module.state_dict(), rtol=0, atol=0)


@mock.patch.dict(os.environ)
def resume_under_ddp(folder):
    os.environ["LOCAL_RANK"] = str(torch.distributed.get_rank())  # so that it launches no process

    # Lightning's own sampler shuffles differently after a resume.
    own_share = DataLoader(batches()[torch.distributed.get_rank() :: 2], batch_size=None)
    settings = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}

    def fit(max_epochs, ckpt_path=None):
        trainer = quiet_trainer(folder, EMA(0.8), max_epochs=max_epochs, **settings)
        trainer.fit(module := Net(), own_share, data(), ckpt_path=ckpt_path)
        return module

    fit(1).trainer.save_checkpoint(path := folder / "halfway.ckpt")
    straight, resumed = fit(2), fit(2, path)
    torch.testing.assert_close(floats_of(straight), average_of(straight.history, 0.8))
    torch.testing.assert_close(
        dict(resumed.named_parameters()), dict(straight.named_parameters()), rtol=0, atol=0
    )
    return straight.model[0].weight.tolist()


def test_ddp(ranks, tmp_path):  # noqa: F811
    first, second = ranks(2).run(resume_under_ddp, tmp_path)
    assert first == second


def test_invalid_decay():
    with pytest.raises(ValueError, match="ema_decay"):
        EMA(1.0)


def test_torchs_optimizer_is_refused(fit):
    with pytest.raises(TypeError, match="EMAWeightAveraging"):
        fit(Net(torch.optim.AdamW), EMA())


def test_a_sharding_strategy_is_refused():
    trainer = mock.Mock(strategy=lightning.pytorch.strategies.ModelParallelStrategy())
    with pytest.raises(RuntimeError, match="ModelParallelStrategy"):
        EMA().setup(trainer, Net(), "fit")


@cases("accumulation", [1, 3])
def test_step_in_backward(fit, accumulation):
    class SeesNoGradient(Net):
        def on_before_optimizer_step(self, optimizer):
            assert all(is_spent(param.grad) for param in self.parameters())

    fit = functools.partial(fit, accumulate_grad_batches=accumulation)
    got, want = fit(SeesNoGradient(), EMA(0.8), StepInBackward()), fit(Net(), EMA(0.8))
    assert got.losses == want.losses
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_step_in_backward_refuses_clipping_before_any_update(fit):
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(module := Net(), StepInBackward(), gradient_clip_val=1.0)
    assert not module.losses


def test_cli_takes_the_full_path_of_a_class(monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    monkeypatch.setattr("sys.argv", ["cli"])
    flags = [
        "--optimizer=fused_optim.Adam",
        "--optimizer.max_grad_norm=0.5",
        "--trainer.logger=false",
    ]
    optimizer = LightningCLI(BoringModel, args=flags, run=False).model.configure_optimizers()
    assert type(optimizer) is fused_optim.Adam
    assert optimizer.defaults["max_grad_norm"] == 0.5
