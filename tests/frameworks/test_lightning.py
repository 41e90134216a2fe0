"""Lightning, which steps through a closure and gives its wrapper the optimizer's class."""

import functools

import pytest
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import fused_optim
from tests.algorithms import named
from tests.explained import assert_on_the_kernels
from tests.harness import bits, cases, only
from tests.regression import BATCHES, assert_follows, batches, loss_of, new_model

lightning = pytest.importorskip("lightning")

pytestmark = [
    only(named("adamw", "sgd_nesterov")),
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
]


class Regression(lightning.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.model, self.build, self.losses = new_model(), build, []

    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        opt = self.build(self.parameters())
        return [opt], [{"scheduler": ExponentialLR(opt, 0.9), "interval": "step"}]


class ManualRegression(Regression):
    def __init__(self, build):
        super().__init__(build)
        self.automatic_optimization = False

    def training_step(self, batch):
        opt = self.optimizers()
        opt.zero_grad()
        self.manual_backward(super().training_step(batch))
        opt.step()


@pytest.fixture
def fit(device, tmp_path):
    def fit(module, epochs=1, checkpoint=None, **settings):
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=1,
            max_epochs=epochs,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            **settings,
        )
        trainer.fit(module, DataLoader(batches(), batch_size=None), ckpt_path=checkpoint)
        return module

    return fit


def test_clipping_under_bf16_mixed_follows_torch(algorithm, fit):
    mixed = functools.partial(fit, precision="bf16-mixed")
    got = mixed(Regression(algorithm.build), gradient_clip_val=0.5)
    want = mixed(Regression(algorithm.build_torch), gradient_clip_val=0.5)
    assert_follows(got.losses, want.losses, tolerance=1e-2)
    assert got.losses != pytest.approx(mixed(Regression(algorithm.build)).losses, rel=1e-2)
    assert_on_the_kernels(got.optimizers())


def test_fused_rules_out_clipping_as_it_does_in_torch(algorithm, fit):
    for kind in (algorithm.fused_class, algorithm.torch_class):
        module = Regression(functools.partial(kind, fused=True))
        with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
            fit(module, precision="bf16-mixed", gradient_clip_val=0.5)


def test_manual_optimization_follows_torch(algorithm, fit):
    got, want = (fit(ManualRegression(build)) for build in (algorithm.build, algorithm.build_torch))
    assert_follows(got.losses, want.losses)


@cases("precision", ["32-true", "bf16-mixed", "bf16-true", "16-true"])
def test_checkpoint_resumes_bit_for_bit(algorithm, fit, precision, tmp_path):
    fit, checkpoint = functools.partial(fit, precision=precision), tmp_path / "halfway.ckpt"
    straight = fit(Regression(algorithm.build), epochs=2)
    fit(Regression(algorithm.build)).trainer.save_checkpoint(checkpoint)
    resumed = fit(Regression(algorithm.build), epochs=2, checkpoint=checkpoint)
    assert resumed.losses == straight.losses[BATCHES:]
    assert [*map(bits, resumed.parameters())] == [*map(bits, straight.parameters())]


def test_checkpoint_of_torch_resumes(algorithm, fit, tmp_path):
    checkpoint = tmp_path / "halfway.ckpt"
    want = fit(Regression(algorithm.build_torch), epochs=2)
    stopped = fit(Regression(algorithm.build_torch))
    stopped.trainer.save_checkpoint(checkpoint)
    resumed = fit(Regression(algorithm.build), epochs=2, checkpoint=checkpoint)
    assert_follows(stopped.losses + resumed.losses, want.losses)


def in_backward(build):
    def build_and_hook(params):
        opt = build(params)
        fused_optim.step_in_backward(opt)
        return opt

    return build_and_hook


@cases("module", [Regression, ManualRegression])
def test_step_in_backward(algorithm, fit, module):
    ordinary, early = module(algorithm.build), module(in_backward(algorithm.build))
    fit(ordinary)
    fit(early)
    assert early.losses == ordinary.losses


@cases("settings", [{"accumulate_grad_batches": 2}, {"gradient_clip_val": 1.0}])
def test_step_in_backward_stops_accumulation_and_clipping(algorithm, fit, settings):
    with pytest.raises(RuntimeError, match="step_in_backward"):
        fit(Regression(in_backward(algorithm.build)), **settings)


def test_checkpoint_while_the_average_is_in_is_refused(algorithm, fit, tmp_path):
    class SavesTheAverage(Regression):
        def on_train_end(self):
            with self.optimizers().ema_weights(self):
                self.trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
                self.trainer.save_checkpoint(tmp_path / "to resume.ckpt")

    with pytest.raises(RuntimeError, match="inside ema_weights"):
        fit(SavesTheAverage(functools.partial(algorithm.build, ema_decay=0.9)))
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["weights.ckpt"]
