"""torch.compile of a whole train step, with Inductor."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.optim.lr_scheduler import ExponentialLR

from tests.algorithms import named
from tests.harness import cases, only
from tests.regression import assert_follows, batches, loss_of, new_model

pytestmark = [pytest.mark.slow, pytest.mark.needs_real_gpu("Triton cannot run on the stand-in")]

WARM_UP = 2


@pytest.fixture
def inductor():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):  # no pool of processes to outlive us
        yield CompileCounterWithBackend("inductor")
    torch.compiler.reset()


def with_backward_first(model, opt):
    def train_step(batch):
        loss = loss_of(model, batch)
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss.detach()

    return train_step


def with_a_closure(model, opt):
    def train_step(batch):
        def closure():
            opt.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        return opt.step(closure).detach()

    return train_step


def scheduled_losses(opt, train_step, device):
    scheduler = ExponentialLR(opt, 0.8)
    losses = []
    for index, batch in enumerate(batches(device=device)):
        with torch.compiler.set_stance("default" if index < WARM_UP else "fail_on_recompile"):
            losses.append(train_step(batch).item())
        scheduler.step()
    return losses


@only(named("adamw", "sgd_nesterov"))
@cases("as_lr", [float, torch.tensor])
@pytest.mark.filterwarnings(r"error:.*optimizer\.step\(\)")  # a scheduler that missed the step
def test_changing_the_learning_rate_recompiles_nothing(algorithm, device, inductor, as_lr):
    model, twin = new_model().to(device), new_model().to(device)
    opt = algorithm.build(model.parameters(), lr=as_lr(0.05))
    compiled = torch.compile(with_backward_first(model, opt), backend=inductor)
    got = scheduled_losses(opt, compiled, device)
    assert inductor.frame_count > 0

    opt = algorithm.build_torch(twin.parameters(), lr=as_lr(0.05))
    assert_follows(got, scheduled_losses(opt, with_backward_first(twin, opt), device))


@only(named("adamw"))
@cases("make_step", [with_backward_first, with_a_closure])
def test_hooks_fire_once_and_stay_outside_the_graph(algorithm, device, inductor, make_step):
    model, twin = new_model().to(device), new_model().to(device)
    opt, calls = algorithm.build(model.parameters()), []
    opt.register_step_pre_hook(lambda *_: calls.append("pre"))
    opt.register_step_post_hook(lambda *_: calls.append("post"))
    got = scheduled_losses(opt, torch.compile(make_step(model, opt), backend=inductor), device)
    assert calls == ["pre", "post"] * len(got)

    opt = algorithm.build_torch(twin.parameters())
    assert_follows(got, scheduled_losses(opt, make_step(twin, opt), device))
