"""A loop in which `step_in_backward` would not give the ordinary loop's weights is stopped."""

import pytest
import torch
from torch import nn

import fused_optim
from fused_optim import step_in_backward
from tests.harness import cases
from tests.options.test_backward import (
    ADAM,
    assert_same_training,
    both_loops,
    checkpointed,
    clear_by_hand,
    each_bucket,
    failing_below_the_last_layer,
    reentrant,
)


def stops(reason=""):
    return pytest.raises(RuntimeError, match=f"step_in_backward.*{reason}")


USES = {
    "clip by norm": lambda run: nn.utils.clip_grad_norm_(run.params, 0.01),
    "clip by value": lambda run: nn.utils.clip_grad_value_(run.params, 0.01),
    "log": lambda run: run.params[0].grad.norm(),
    "edit the data": lambda run: run.params[0].grad.data.mul_(2),
    "torch's optimizer": lambda run: torch.optim.SGD(run.params).step(),
    "another of ours": lambda run: fused_optim.SGD(run.params).step(),
}


@each_bucket
@cases("use", USES)
def test_use_of_a_gradient(device, bucket_bytes, use):
    _, run, _ = both_loops(ADAM, device, bucket_bytes)
    run.loss().backward()
    with stops("ordinary loop"):
        USES[use](run)


@cases("fused", [None, True])
def test_grad_scaler(device, fused):
    _, run, _ = both_loops(ADAM, device, fused=fused)
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(run.loss()).backward()
    with stops("GradScaler"):
        scaler.step(run.opt)


@each_bucket
@cases("second_layers", [(0, 1), (2, 3)])
def test_accumulation(device, bucket_bytes, second_layers):
    _, run, _ = both_loops(ADAM, device, bucket_bytes)
    run.loss((0, 1)).backward()
    before = run.stored_bits()
    with stops("paused"):
        run.loss(second_layers).backward()
    assert run.stored_bits() == before


@cases("clear", [lambda run: run.opt.zero_grad(), clear_by_hand])
@cases("generator_goes_first", [False, True])
def test_pass_for_another_model(device, clear, generator_goes_first):
    def train_gan(critic):
        for is_critics_turn in [not generator_goes_first, generator_goes_first] * 2:
            clear(critic)
            critic.loss().backward()
            if is_critics_turn:
                critic.opt.step()

    with stops("another model"):
        train_gan(both_loops(ADAM, device)[1])


def test_pass_for_another_model_can_be_paused(device):
    ordinary, critic, handle = both_loops(ADAM, device)
    for _ in range(2):
        ordinary.loss().backward()
        with handle.paused():
            critic.loss().backward()
        for run in (ordinary, critic):
            run.opt.zero_grad()
        assert_same_training(ordinary, critic)


@cases("clear", [lambda run: run.opt.zero_grad(), clear_by_hand])
def test_retry_after_a_pass_that_failed_halfway(device, clear):
    _, run, _ = both_loops(ADAM, device)
    with pytest.raises(KeyError):
        run.loss(call=failing_below_the_last_layer).backward()
    before = run.stored_bits()
    for _ in range(2):  # a loop that retries would swallow a single error
        clear(run)
        with stops("twice"):
            run.loss().backward()
    assert run.stored_bits() == before
    step_in_backward(run.opt)
    run.opt.zero_grad()
    run.train(1)
    assert run.stored_bits() != before


def test_tied_weight_in_two_reentrant_checkpoints(device):
    _, run, _ = both_loops(ADAM, device)
    with stops("use_reentrant=False"):
        run.loss((0, 1, 0), reentrant).backward()


def test_subclass_with_its_own_step():
    class Halved(fused_optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] /= 2
            super().step()

    with stops("Halved has a step"):
        step_in_backward(Halved(nn.Linear(2, 2).parameters()))


@cases("is_tensor", [False, True])
def test_setting_that_changes_after_the_update(device, is_tensor):
    _, run, _ = both_loops(ADAM, device, lr=torch.tensor(0.1) if is_tensor else 0.1)
    run.loss().backward()
    run.opt.param_groups[0]["lr"] *= 0.5
    with stops("lr changed"):
        run.opt.step()


def test_gradient_that_is_dropped_after_the_update(device):
    _, run, _ = both_loops(ADAM, device)
    run.loss().backward()
    run.params[2].grad = None
    with stops("dropped or replaced"):
        run.opt.step()


@pytest.mark.cuda
@each_bucket
def test_reentrant_checkpoints_across_devices_are_right_or_stopped(bucket_bytes):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def weights_after_training(in_backward):
        torch.manual_seed(0)
        a, b, c = layers = nn.ModuleList(nn.Linear(4, 4).cuda(index) for index in (0, 1, 0))
        opt = fused_optim.SGD(layers.parameters(), lr=0.1)
        if in_backward:
            step_in_backward(opt, bucket_bytes=bucket_bytes)
        for _ in range(3):
            x = torch.ones(2, 4, device="cuda:0", requires_grad=True)
            x = reentrant(lambda x: b(a(x).cuda(1)), x)
            reentrant(lambda x: c(x.cuda(0)), x).sum().backward()
            opt.step()
            opt.zero_grad()
        return [param.tolist() for param in layers.parameters()]

    try:  # which of the two depends on the thread that ends a nested pass
        outcome = weights_after_training(True)
    except RuntimeError as error:
        outcome = str(error)
    assert outcome == weights_after_training(False) or "use_reentrant=False" in outcome


@cases("call", [checkpointed, reentrant])
def test_checkpoint_that_reads_an_updated_weight(device, call):
    _, run, _ = both_loops(ADAM, device)

    def tied_without_a_gradient(layer, x, index):
        if index != 0:
            return layer(x, index)
        return call(lambda x: layer(x, 0) @ run.params[6].detach(), x)

    with stops("reads it again"):
        run.loss(call=tied_without_a_gradient).backward()
    run.opt.zero_grad()
    assert {type(param) for param in run.params} == {nn.Parameter}


def test_second_optimizer_for_only_some_of_the_parameters(device):
    ordinary, run, _ = both_loops(ADAM, device)
    with stops("another optimizer updates some"):
        step_in_backward(fused_optim.SGD(run.params[2:4]))
    assert_same_training(ordinary, run)
