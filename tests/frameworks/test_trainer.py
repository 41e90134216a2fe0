"""Hugging Face Trainer, fine-tuning a pretrained model."""

import tempfile

import pytest
import torch

import fused_optim
from tests.explained import assert_on_the_kernels
from tests.regression import assert_follows

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

MODEL = "distilbert/distilgpt2"
TEXT = "A fused optimizer reads each weight once, and writes it once."
STEPS, STOP_AFTER = 4, 2


class SaveAndStop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_training_stop = state.global_step == STOP_AFTER


def fine_tune(optimizer_class, folder, callbacks=(), resume=False):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        weight_decay=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=[{"input_ids": tokens[0], "labels": tokens[0]}] * STEPS,
        optimizer_cls_and_kwargs=(optimizer_class, {"lr": 1e-4}),
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_stopped_and_resumed_fine_tuning_follows_torch():
    # Not tmp_path, where pytest would keep a gigabyte of checkpoint.
    with tempfile.TemporaryDirectory() as folder:
        want = losses_of(fine_tune(torch.optim.AdamW, folder))
        assert len(losses_of(fine_tune(fused_optim.AdamW, folder, [SaveAndStop()]))) == STOP_AFTER
        resumed = fine_tune(fused_optim.AdamW, folder, resume=True)
    assert_follows(losses_of(resumed), want, tolerance=1e-3)
    assert {float(state["step"]) for state in resumed.optimizer.state.values()} == {STEPS}
    assert_on_the_kernels(resumed.optimizer)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, labels):
        return {"loss": 20 * (self.layer(labels) - labels).square().mean()}


def logs_of_a_small_run(folder, in_backward=None, **settings):
    model = Regression()
    opt = fused_optim.SGD(model.parameters(), lr=0.01)
    if in_backward is not None:
        fused_optim.step_in_backward(opt, **in_backward)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        **settings,
    )
    rows = [{"labels": row} for row in torch.randn(64, 8)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(opt, None))
    trainer.train()
    return [log[key] for log in trainer.state.log_history[:3] for key in ("loss", "grad_norm")]


def test_step_in_backward_logs_the_true_norm(tmp_path):
    want = logs_of_a_small_run(tmp_path, max_grad_norm=0)
    got = logs_of_a_small_run(tmp_path, {"keep_norms": True}, max_grad_norm=0)
    assert got == pytest.approx(want, rel=1e-6)


@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 0, "gradient_accumulation_steps": 2}])
def test_step_in_backward_stops_clipping_and_accumulation(tmp_path, settings):
    with pytest.raises(RuntimeError, match="step_in_backward"):
        logs_of_a_small_run(tmp_path, {"keep_norms": True}, **settings)
