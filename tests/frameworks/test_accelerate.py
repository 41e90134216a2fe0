"""Accelerate, which wraps the optimizer and passes its state through a checkpoint."""

import contextlib
import functools

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import fused_optim
from tests.algorithms import ONE_PER_CLASS, named
from tests.explained import assert_on_the_kernels
from tests.harness import NARROW, bits, cases, only
from tests.regression import assert_follows, batches, loss_of, new_model

accelerate = pytest.importorskip("accelerate")


class Training:
    def __init__(self, build, device, dtype=torch.float32, **settings):
        self.accelerator = accelerate.Accelerator(cpu=device.type == "cpu", **settings)
        self.batches = batches(dtype, device)
        model = new_model(dtype).to(device)
        opt = build(model.parameters())
        prepared = self.accelerator.prepare(model, opt, ExponentialLR(opt, 0.9))
        self.model, self.opt, self.scheduler = prepared
        self.pause = contextlib.nullcontext

    def epoch(self, clips=True):
        losses = []
        for batch in self.batches:
            with self.accelerator.accumulate(self.model):
                loss = loss_of(self.model, batch)
                with contextlib.nullcontext() if self.accelerator.sync_gradients else self.pause():
                    self.accelerator.backward(loss)
                if clips and self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.opt.step()
                self.scheduler.step()
                self.opt.zero_grad()
            losses.append(loss.item())
        return losses


@only(named("adamw", "sgd_nesterov"))
@cases(("precision", "tolerance"), [("no", 1e-4), ("bf16", 1e-2)])
def test_accumulated_and_clipped_run_follows_torch(algorithm, device, precision, tolerance):
    ours, theirs = (
        Training(build, device, mixed_precision=precision, gradient_accumulation_steps=2)
        for build in (algorithm.build, algorithm.build_torch)
    )
    assert_follows(ours.epoch(), theirs.epoch(), tolerance)
    assert_on_the_kernels(ours.opt)


@only(named("adamw", "sgd_nesterov"))
@cases("dtype", [torch.float32, *NARROW])
def test_load_state_resumes_bit_for_bit(algorithm, device, dtype, tmp_path):
    straight, resumed = (Training(algorithm.build, device, dtype) for _ in range(2))
    straight.epoch()
    straight.accelerator.save_state(tmp_path)
    resumed.accelerator.load_state(tmp_path)
    assert resumed.epoch() == straight.epoch()
    assert [*map(bits, resumed.model.parameters())] == [*map(bits, straight.model.parameters())]


@only(ONE_PER_CLASS)
def test_prepare_keeps_the_float32_state_of_float16(run):
    run.warm_up(run.new_params(dtype=torch.float16))
    before = run.stored_bits()
    accelerate.Accelerator(cpu=run.device.type == "cpu").prepare(run.opt)
    assert run.stored_bits() == before


@only(named("adamw"))
@cases("overflows", [False, True])
def test_step_that_the_scaler_skips_is_reported(run, overflows):
    accelerate.Accelerator(cpu=run.device.type == "cpu")
    scaler = torch.amp.GradScaler(run.device.type)  # Accelerate makes its own only on a GPU
    run.warm_up()
    before = run.stored_bits()
    opt = accelerate.optimizer.AcceleratedOptimizer(run.opt, scaler=scaler)
    scaler.scale(run.params[0].sum() * (torch.inf if overflows else 1)).backward()
    opt.step()
    assert opt.step_was_skipped == (run.stored_bits() == before) == overflows


@only(named("adamw"))
def test_step_in_backward_through_the_wrapper(algorithm, device):
    ordinary, early = (Training(algorithm.build, device) for _ in range(2))
    fused_optim.step_in_backward(early.opt)
    assert early.epoch(clips=False) == ordinary.epoch(clips=False)
    with pytest.raises(RuntimeError, match=r"step_in_backward.*Clipping"):
        early.epoch(clips=True)


@only(named("adamw"))
def test_step_in_backward_accumulates_while_it_is_paused(algorithm, device):
    ordinary, early = (
        Training(algorithm.build, device, gradient_accumulation_steps=2) for _ in range(2)
    )
    early.pause = fused_optim.step_in_backward(early.opt).paused
    assert early.epoch(clips=False) == ordinary.epoch(clips=False)


@only(named("adamw"))
def test_added_options_under_accumulation(algorithm, device):
    options = {"ema_decay": 0.8, "master_weights": True, "state_dtype": "int8"}
    build = functools.partial(algorithm.build, max_grad_norm=0.5, skip_nonfinite=True, **options)
    prepared = Training(build, device, torch.bfloat16, gradient_accumulation_steps=2)
    prepared.epoch(clips=False)
    model = new_model(torch.bfloat16).to(device)
    scheduler = ExponentialLR(opt := build(model.parameters()), 0.9)
    for pair in zip(prepared.batches[::2], prepared.batches[1::2], strict=True):
        for batch in pair:
            (loss_of(model, batch) / 2).backward()
        opt.step()
        scheduler.step()
        opt.zero_grad()
    for export in (type(opt).ema_state_dict, type(opt).master_state_dict):
        got, want = export(prepared.opt.optimizer, prepared.model), export(opt, model)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
