"""The less usual ways in which programs use torch.optim."""

import copy
import importlib
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fused_optim
from tests.algorithms import BY_NAME, ONE_PER_CLASS, named, with_step_count
from tests.harness import Run, cases, only, through_disk
from tests.optimizers.test_bad_input import assert_refused

ADAM = BY_NAME["adam"]


def stepping(module, **options):
    def update(param, grad):
        param.grad = grad * 1
        opt = module.SGD([param], lr=0.5, momentum=0.9, **options)
        opt.step()
        return param * 1

    return update


def by_jit(function):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        return torch.jit.trace(function, (torch.ones(4), torch.ones(4)), check_trace=False)


TRACERS = {
    "make_fx": lambda function: make_fx(function)(torch.ones(4), torch.ones(4)),
    "make_fx before dispatch": lambda f: make_fx(f, pre_dispatch=True)(
        torch.ones(4), torch.ones(4)
    ),
    "jit": by_jit,
    "vmap": torch.vmap,
    "functionalize": torch.func.functionalize,
}


@cases("tracer", TRACERS)
def test_traced_step_is_torchs(tracer):
    def replayed(module):
        return TRACERS[tracer](stepping(module))(torch.full((4,), 3.0), torch.arange(4.0)).tolist()

    assert replayed(fused_optim) == replayed(torch.optim) == [3, 2.5, 2, 1.5]


def test_traced_zero_grad_is_recorded():
    def zeroed(param, grad):
        param.grad = grad * 1
        fused_optim.SGD([param]).zero_grad(set_to_none=False)
        return param.grad

    assert not TRACERS["make_fx"](zeroed)(torch.ones(4), torch.ones(4)).any()


@cases("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}, {"ema_decay": 0.9}])
def test_traced_step_does_not_drop_an_option(options):
    with pytest.raises(RuntimeError, match=f"make_fx.*{next(iter(options))}"):
        TRACERS["make_fx"](stepping(fused_optim, **options))


@only(ONE_PER_CLASS)
def test_class_can_be_put_in_torchs_place(algorithm, monkeypatch):
    want = Run(algorithm)
    want.warm_up()
    for name in fused_optim.optimizers.__all__:
        monkeypatch.setattr(torch.optim, name, getattr(fused_optim, name), raising=False)
    got = Run(algorithm)
    got.warm_up()
    got.opt.load_state_dict(got.opt.state_dict())
    assert got.stored_bits() == want.stored_bits()


class OwnConstructor(fused_optim.SGD):
    def __init__(self, params):
        torch.optim.SGD.__init__(self, params, lr=0.5)


class OwnState(fused_optim.SGD):
    def __init__(self, params):
        super().__init__(params, lr=0.5)

    def __getstate__(self):
        return {name: getattr(self, name) for name in ("defaults", "state", "param_groups")}


@cases("subclass", [OwnConstructor, OwnState])
def test_subclass_that_leaves_out_our_methods(subclass):
    original = subclass([nn.Parameter(torch.ones(2))])
    for opt in (copy.deepcopy(original), original):
        (param,) = opt.param_groups[0]["params"]
        param.grad = torch.ones(2)
        opt.step()
        opt.load_state_dict(opt.state_dict())
        assert param.tolist() == [0.5, 0.5]


def test_two_threads_save_at_once():
    run = Run(ADAM)
    run.warm_up(run.new_params(dtype=torch.bfloat16), master_weights=True)
    saved, other = [], threading.Thread(target=lambda: saved.append(run.opt.state_dict()))

    def let_the_other_thread_in(*_):
        if other.ident is None:
            other.start()
            other.join(0.2)

    run.opt.register_state_dict_pre_hook(let_the_other_thread_in)
    run.opt.register_state_dict_post_hook(let_the_other_thread_in)
    saved.append(run.opt.state_dict())
    other.join()
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"])


@cases("betas", [(1.0, 0.999), (0.9, 1), (-0.1, 0.9), (torch.tensor(1.0), torch.tensor(0.9))])
@only(named("adam", "adamax", "radam"))
def test_beta_out_of_range(algorithm, betas):
    run = Run(algorithm)
    run.warm_up()
    saved = through_disk(run.opt.state_dict())
    saved["param_groups"][0]["betas"] = betas
    assert_refused(run, "betas", error=ValueError, action=lambda: run.opt.load_state_dict(saved))
    run.opt.param_groups[0]["betas"] = betas
    assert_refused(run, "betas", error=ValueError)


@cases("count", [-1.0, float("nan")])
@only(with_step_count(ONE_PER_CLASS))
def test_impossible_step_count(run, count):
    run.warm_up()
    saved = through_disk(run.opt.state_dict(), run.device)
    saved["state"][1]["step"].fill_(count)
    assert_refused(run, "'step'", error=ValueError, action=lambda: run.opt.load_state_dict(saved))
    run.opt.state[run.params[1]]["step"] = torch.tensor(count)
    assert_refused(run, "parameter 1", "'step'")


@cases("name", ["adamw", "sgd", "lbfgs", "lr_scheduler", "optimizer", "_functional"])
def test_submodules_have_torchs_names_and_our_classes(name):
    ours, theirs = (
        importlib.import_module(f"{top}.{name}") for top in ("fused_optim", "torch.optim")
    )
    for key in getattr(theirs, "__all__", ["adamw"]):
        is_replaced = key in fused_optim.optimizers.__all__
        assert getattr(ours, key) is getattr(fused_optim if is_replaced else theirs, key)


@pytest.mark.skipif(
    not hasattr(torch.optim, "preserve_state_dtype_on_load"), reason="needs torch 2.16"
)
@cases(("saved", "live"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
@cases("preserves", [False, True])
def test_preserve_state_dtype_on_load(saved, live, preserves):
    first, second = Run(ADAM, is_torch=True), Run(ADAM)
    first.warm_up(first.new_params(dtype=saved))
    with fused_optim.preserve_state_dtype_on_load(preserves):
        second.resume(second.new_params(dtype=live), first.opt.state_dict())
    for _ in ("loaded", "after a step"):
        assert second.opt.state[second.params[0]]["exp_avg"].dtype == (saved if preserves else live)
        second.step()
