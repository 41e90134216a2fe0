"""What the update computes, under every setting."""

import pytest
import torch

from fused_optim._state.spec import StateSpecs
from tests.algorithms import BY_NAME, IN_TORCH, named, taking
from tests.harness import NARROW, WIDE, Run, cases, only, snapshot


@cases(
    ("pair", "options"),
    [
        *[(algorithm, {"maximize": True}) for algorithm in IN_TORCH],
        *[(algorithm, {"weight_decay": 0}) for algorithm in IN_TORCH],
        *[(algorithm, {"eps": 0.5}) for algorithm in taking("eps")],
        *[(algorithm, {"betas": (0.0, 0.0)}) for algorithm in taking("betas")],
        (BY_NAME["adam"], {"betas": (0.3, 0.99999)}),
        (BY_NAME["adam"], {"decoupled_weight_decay": True}),
        (BY_NAME["sgd_momentum"], {"momentum": 0}),
    ],
    indirect=["pair"],
)
def test_constructor_options_are_honoured(pair, options):
    for run in pair:
        run.warm_up(**options)
    pair.check()


def test_weight_decay_uses_the_weights_from_before_the_update(pair):
    for run in pair:
        run.start(run.new_params(dtype=torch.float64), lr=0.5, weight_decay=0.9)
        run.step(2)
    pair.check()


def test_each_parameter_counts_its_own_steps(pair):
    for run in pair:
        run.start()
        for missing in [(), (), (2,), (2,), (0,), (0, 1, 2), (1,), ()]:
            run.step(skip=missing)
    pair.check()


def test_zero_gradient_is_a_step_not_a_skip(pair):
    for run in pair:
        run.start(weight_decay=0)
        run.step(layout=torch.zeros_like)
        run.step(2)
        run.step(2, layout=torch.zeros_like)
    pair.check()


@only(named("amsgrad", "adamw_amsgrad", "adamax"), "pair")
def test_running_maximum_outlives_a_gradient_spike(pair):
    for run in pair:
        run.start()
        run.step(layout=lambda grad: grad * 10)
        run.step(4)
    pair.check()


@only(named("adam", "adamw"))
@cases("dtype", NARROW)
def test_betas_are_not_rounded_to_the_parameter_dtype(run, dtype):
    run.start(run.new_params([(67,)], dtype), weight_decay=0, betas=(0.9, 0.9999))
    run.step(layout=lambda grad: torch.full_like(grad, 16))
    second_moment = snapshot(run.opt.state[run.params[0]]["exp_avg_sq"]).float()
    assert torch.allclose(second_moment, torch.tensor(256 * 1e-4), rtol=0.01)


@cases("options", [{"weight_decay": 0}, {"maximize": True}])
def test_step_neither_changes_nor_borrows_the_gradient(pair, options):
    for run in pair:
        run.start(**options)
        for _ in range(3):
            run.set_grads()
            versions = [p.grad._version for p in run.params]
            for p in run.params:
                run.retire(p.grad)
            run.apply()
            assert [p.grad._version for p in run.params] == versions
    pair.check()


@cases("maximize", [False, True])
def test_step_between_forward_and_backward_is_caught_by_autograd(run, maximize):
    run.warm_up(maximize=maximize)
    for p in run.params:
        loss = p.square().sum()
        version = p._version
        run.step()
        assert p._version > version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@cases("dtype", WIDE)
@cases("shape", [(), (1,)])
def test_tensor_learning_rate_is_read_at_every_step(pair, shape, dtype):
    for run in pair:
        lr = torch.full(shape, 0.0625, dtype=dtype)
        run.warm_up(lr=lr)
        lr.fill_(0.25)
        run.step(2)
        assert lr.item() == 0.25
    pair.check()


@cases("state_dtype", [None, torch.int8])
def test_buffer_can_start_from_the_weights(device, state_dtype):
    run = Run(BY_NAME["adam"], device)
    run.start([torch.arange(4096, device=device) % 4.0], state_dtype=state_dtype)
    (param,) = run.params
    spec = StateSpecs(run.opt).of(param, run.opt.param_groups[0])
    spec.entries["exp_avg"].starts_from_weights = True
    started = spec.completed({}, param)["exp_avg"]
    assert torch.equal(started.float(), param)
    started.zero_()
    assert param.any()
