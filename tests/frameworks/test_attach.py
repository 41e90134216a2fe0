"""`attach`, against the same Trainer with its own AdamW."""

import math
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fused_optim
from fused_optim._distributed.wrappers import innermost
from fused_optim._gradients import squares
from fused_optim._gradients.spent import is_spent
from fused_optim.integrations.transformers import attach
from tests.explained import assert_on_the_kernels
from tests.frameworks.conftest import reset_accelerate
from tests.harness import cases

accelerate = pytest.importorskip("accelerate")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

from tests.frameworks import tiny_gpt  # noqa: E402
from tests.frameworks.tiny_gpt import (  # noqa: E402
    assert_same,
    logged,
    new_model,
    new_trainer,
    weights,
    with_lora,
)


def trained(trainer, *args, resume=None, **options):
    attach(trainer, *args, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def assert_follows_trainer(make, *args, **options):
    theirs = make()
    start = weights(theirs.model)
    theirs.train()
    ours = trained(make(), *args, **options)
    assert_same(weights(ours.model), weights(theirs.model), 1e-5)
    assert (
        max((value - start[key]).abs().max() for key, value in weights(ours.model).items()) > 1e-3
    )
    for name in ("grad_norm", "learning_rate"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-4)
    assert_on_the_kernels(ours.optimizer)
    return ours


def test_importing_needs_no_framework():
    code = (
        "import sys, fused_optim.integrations.transformers\n"
        "assert not {'transformers', 'accelerate', 'lightning', 'timm'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@cases(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 3, "lr_scheduler_type": "cosine"},
        {"max_grad_norm": 0, "logging_steps": 2, "logging_first_step": True},
        {"max_grad_norm": 0, "logging_strategy": "epoch"},
    ],
)
def test_follows_trainers_own_adamw(tmp_path, settings):
    ours = assert_follows_trainer(lambda: new_trainer(tmp_path, **settings))
    assert logged(ours, "grad_norm")
    assert type(ours).__name__ == "Trainer"


def test_mixed_precision_takes_the_steps_of_trainers_own(tmp_path):
    # Two steps, the first at a rate of 0: later, bfloat16 would magnify float32's last bits.
    assert_follows_trainer(lambda: new_trainer(tmp_path, bf16=True, max_steps=2))


def test_a_step_that_overflows_under_a_scaler_is_skipped(tmp_path):
    def make():
        trainer = new_trainer(tmp_path, optim="adamw_torch")
        # Accelerate makes its own only on a GPU.
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
        accelerator.state._mixed_precision = "fp16"
        accelerator.autocast_handler = accelerate.AutocastKwargs(enabled=False)
        factors = iter([1, 1, math.inf, 1, 1, 1])
        trainer.model.transformer.ln_f.bias.register_hook(lambda grad: grad * next(factors))
        return trainer

    (theirs := make()).train()
    reset_accelerate()
    ours = trained(make())
    assert_same(weights(ours.model), weights(theirs.model), 1e-5)
    norms, their_norms = logged(ours, "grad_norm"), logged(theirs, "grad_norm")
    assert not math.isfinite(norms.pop(2) + their_norms.pop(2))
    assert norms == pytest.approx(their_norms, rel=1e-4)


@cases(("max_grad_norm", "passes"), [(0.5, 6), (0, 3)])
def test_only_the_step_takes_a_norm_and_only_if_it_is_needed(tmp_path, max_grad_norm, passes):
    trainer = new_trainer(tmp_path, max_grad_norm=max_grad_norm, logging_steps=3)
    trainer.accelerator.clip_grad_norm_ = mock.Mock(side_effect=AssertionError)
    with mock.patch.object(squares, "on_this_rank", wraps=squares.on_this_rank) as measure:
        trained(trainer)
    assert measure.call_count == passes
    assert len(logged(trainer, "grad_norm")) == 2


def test_lora(tmp_path):
    pytest.importorskip("peft")
    assert_follows_trainer(lambda: new_trainer(tmp_path, with_lora(new_model())))


def test_seq2seq_trainer(tmp_path):
    def make():
        arguments = tiny_gpt.arguments(tmp_path, transformers.Seq2SeqTrainingArguments)
        return transformers.Seq2SeqTrainer(new_model(), arguments, train_dataset=tiny_gpt.ROWS)

    assert isinstance(assert_follows_trainer(make), transformers.Seq2SeqTrainer)


def test_trls_sft_trainer(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    words = tokenizers.models.WordLevel({str(index): index for index in range(16)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
    )
    rows = datasets.Dataset.from_dict({"input_ids": tiny_gpt.TOKENS.tolist()})

    def make():
        arguments = tiny_gpt.arguments(tmp_path, trl.SFTConfig, bf16=False)
        return trl.SFTTrainer(
            new_model(), arguments, train_dataset=rows, processing_class=tokenizer
        )

    assert_follows_trainer(make)


class OwnGroups(transformers.Trainer):
    def create_optimizer(self):
        kind, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(self.args)
        first, *rest = self.model.parameters()
        groups = [{"params": [first], "lr": 1e-3}, {"params": rest, "betas": (0.5, 0.6)}]
        self.optimizer = kind(groups, **settings)


def test_groups_of_a_subclass_are_kept(tmp_path):
    assert_follows_trainer(lambda: new_trainer(tmp_path, kind=OwnGroups))


def test_another_algorithm_takes_optim_args(tmp_path):
    settings = {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true"}
    assert_follows_trainer(lambda: new_trainer(tmp_path, **settings), fused_optim.SGD)


@cases("max_grad_norm", [0, 0.5])
def test_lamb_clips_only_as_the_arguments_say(tmp_path, max_grad_norm):
    theirs = new_trainer(tmp_path, max_grad_norm=max_grad_norm)
    settings = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-4, "max_grad_norm": None}
    theirs.optimizer_cls_and_kwargs = (fused_optim.Lamb, settings)
    theirs.train()
    assert min(logged(theirs, "grad_norm")) > 1
    ours = trained(new_trainer(tmp_path, max_grad_norm=max_grad_norm), fused_optim.Lamb)
    assert_same(weights(ours.model), weights(theirs.model), 1e-5)


def test_an_8_bit_optim_gets_8_bit_state(tmp_path):
    trainer = trained(new_trainer(tmp_path, optim="paged_adamw_8bit", max_steps=1))
    assert {group["state_dtype"] for group in trainer.optimizer.param_groups} == {"int8"}
    assert trainer.args.optim == "paged_adamw_8bit"


@cases("accumulation", [1, 3])
def test_step_in_backward(tmp_path, accumulation):
    class SeesNoGradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            assert all(is_spent(param.grad) for param in model.parameters())

    # Eight steps, so that an epoch ends on a short one.
    settings = {"max_grad_norm": 0, "gradient_accumulation_steps": accumulation, "max_steps": 8}
    want, got = trained(new_trainer(tmp_path, **settings)), new_trainer(tmp_path, **settings)
    got.add_callback(SeesNoGradient)
    after = weights(trained(got, step_in_backward=True).model)
    assert_same(after, weights(want.model))
    assert logged(got, "grad_norm") == pytest.approx(logged(want, "grad_norm"), rel=1e-5)
    got.model(tiny_gpt.TOKENS, labels=tiny_gpt.TOKENS).loss.backward()
    assert_same(weights(got.model), after)


@cases(
    ("dtype", "lora", "options"),
    [
        (torch.float32, False, {"skip_nonfinite": True}),
        (torch.float32, False, {"ema_decay": 0.8}),
        (torch.float32, True, {"ema_decay": 0.8}),
        (torch.bfloat16, False, {"master_weights": True, "state_dtype": "int8", "ema_decay": 0.8}),
    ],
)
def test_resumes_bit_for_bit(tmp_path, dtype, lora, options):
    def run(resume=None):
        model = new_model(dtype)
        if lora:
            pytest.importorskip("peft")
            model = with_lora(model)
        settings = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
        return trained(new_trainer(tmp_path, model, **settings), resume=resume, **options)

    straight, resumed = run(), run(tmp_path / "checkpoint-3")
    assert logged(resumed, "loss") == logged(straight, "loss")
    assert_same(weights(resumed.model), weights(straight.model))


@cases("optim", ["adamw_torch_fused", "adamw_bnb_8bit"])
def test_resumes_a_run_of_trainers_own(tmp_path, optim):
    if "bnb" in optim:
        pytest.importorskip("bitsandbytes")
    settings = {"optim": optim, "save_strategy": "steps", "save_steps": 3}
    (theirs := new_trainer(tmp_path, **settings)).train()
    ours = trained(new_trainer(tmp_path, **settings), resume=tmp_path / "checkpoint-3")
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=1e-3)
    assert {float(state["step"]) for state in ours.optimizer.state.values()} == {tiny_gpt.STEPS}


class Averages(transformers.TrainerCallback):
    """The bias-corrected average after each step, in plain torch."""

    def __init__(self, decay):
        self.decay, self.by_step = decay, {}

    def on_step_end(self, args, state, control, model, **_):
        step, now = state.global_step, weights(model)
        share = (1 - self.decay) / (1 - self.decay**step)
        last = self.by_step.get(step - 1, now)
        self.by_step[step] = {
            key: last[key].lerp(value, share) if value.is_floating_point() else value
            for key, value in now.items()
        }


def with_batch_norm():
    model = new_model()
    model.transformer.ln_f = torch.nn.Sequential(torch.nn.BatchNorm1d(8))
    return model


@cases("build", [new_model, with_batch_norm])
def test_average_is_evaluated_and_exported(tmp_path, build):
    settings = {"eval_strategy": "steps", "eval_steps": 2}
    plain = trained(new_trainer(tmp_path, build(), **settings))
    trainer = new_trainer(tmp_path, build(), **settings)
    trainer.add_callback(averages := Averages(0.8))
    trained(trainer, ema_decay=0.8)
    assert logged(trainer, "loss") == logged(plain, "loss")
    assert_same(weights(trainer.model), averages.by_step[6], 1e-6)
    scorer = new_trainer(tmp_path, build())
    for step, score in zip((2, 4, 6), logged(trainer, "eval_loss"), strict=True):
        scorer.model.load_state_dict(averages.by_step[step])
        assert scorer.evaluate()["eval_loss"] == pytest.approx(score, rel=1e-6)


def test_best_checkpoint_holds_the_weights_that_were_scored(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
    # The worst loss, so that the choice is not the last checkpoint.
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    trainer = new_trainer(tmp_path, save_steps=2, **settings, **best)
    trainer.add_callback(averages := Averages(0.8))
    trained(trainer, ema_decay=0.8).save_model(tmp_path / "exported")
    step = trainer.state.best_global_step
    assert step < tiny_gpt.STEPS
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    for folder in (trainer.state.best_model_checkpoint, tmp_path / "exported"):
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_same(weights(saved), averages.by_step[step], 1e-6)


def test_interrupted_run_predicts_with_and_exports_the_average(tmp_path):
    class Interrupts(Averages):
        def on_step_end(self, args, state, *rest, **named):
            super().on_step_end(args, state, *rest, **named)
            if state.global_step == 4:
                raise KeyboardInterrupt

    (trainer := new_trainer(tmp_path)).add_callback(averages := Interrupts(0.8))
    with pytest.raises(KeyboardInterrupt):
        trained(trainer, ema_decay=0.8)
    trainer.save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(weights(saved), averages.by_step[4], 1e-6)
    want = new_trainer(tmp_path, saved).predict(tiny_gpt.ROWS).predictions
    assert (trainer.predict(tiny_gpt.ROWS).predictions == want).all()


def test_live_weights_of_an_earlier_run_are_not_resumed(tmp_path):
    saves = {"save_strategy": "steps", "save_steps": 3}
    trained(new_trainer(tmp_path, learning_rate=0.1, **saves), ema_decay=0.8)
    straight = trained(new_trainer(tmp_path, **saves))
    resumed = trained(new_trainer(tmp_path), resume=tmp_path / "checkpoint-3")
    assert_same(weights(resumed.model), weights(straight.model))


def test_checkpoint_for_ray_tune_has_the_live_weights(tmp_path):
    class Reports(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            trainer._tune_save_checkpoint(str(tmp_path))
            live.append(weights(model))

    live, trainer = [], new_trainer(tmp_path, max_steps=3)
    trainer.add_callback(Reports)
    trained(trainer, ema_decay=0.8)._load_from_checkpoint(str(tmp_path / "checkpoint-3"))
    assert_same(weights(trainer.model), live[-1])


def test_each_run_of_a_search_reads_the_arguments_anew(tmp_path):
    trainer = transformers.Trainer(
        model_init=lambda: new_model(),
        args=tiny_gpt.arguments(tmp_path, max_steps=1),
        train_dataset=tiny_gpt.ROWS,
    )
    trained(trainer).args.learning_rate = 0.25
    trainer.train()
    assert isinstance(optimizer := innermost(trainer.optimizer), fused_optim.AdamW)
    assert optimizer.defaults["lr"] == 0.25


@cases(
    ("settings", "options", "message"),
    [
        ({}, {"optimizer_class": torch.optim.Muon}, "fused_optim's kernels.*Muon"),
        ({}, {"lr": 0.1}, "learning_rate"),
        ({}, {"weight_decay": 0.1}, r"TrainingArguments\(weight_decay"),
        ({"optim": "adafactor"}, {}, "another algorithm than AdamW"),
        ({}, {"step_in_backward": True}, "max_grad_norm=0"),
    ],
)
def test_what_cannot_be_right_is_refused_at_once(tmp_path, settings, options, message):
    trainer = new_trainer(tmp_path, **settings)
    with pytest.raises((TypeError, ValueError), match=message):
        attach(trainer, **options)
    assert type(trainer) is transformers.Trainer


def test_an_optimizer_of_the_users_is_not_replaced(tmp_path):
    class OwnOptimizer(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    with pytest.raises(RuntimeError, match="makes its own SGD"):
        trained(new_trainer(tmp_path, kind=OwnOptimizer))
    (trainer := new_trainer(tmp_path)).create_optimizer()
    with pytest.raises(ValueError, match="has an optimizer already"):
        attach(trainer)


def test_a_transformers_without_the_hooks_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_get_grad_norm")
    with pytest.raises(RuntimeError, match="_get_grad_norm"):
        attach(new_trainer(tmp_path))
