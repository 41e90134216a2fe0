"""The optimizer object, as torch and the frameworks built on it use it."""

import importlib
import inspect
from dataclasses import replace

import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import fused_optim
from tests.algorithms import ONE_PER_CLASS, named, taking
from tests.forking import assert_succeeds_in_a_child
from tests.harness import Pair, UnevenPair, cases, only, threads


@only(ONE_PER_CLASS)
def test_signature_is_that_of_torch_with_optional_keywords_added(algorithm):
    got = inspect.signature(algorithm.fused_class).parameters
    want = inspect.signature(algorithm.torch_class).parameters

    def positional(parameters):
        return [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(got) == positional(want)
    assert {name: got[name].default for name in want} == {n: p.default for n, p in want.items()}
    for added in (got[name] for name in got.keys() - want.keys()):
        assert added.default is not added.empty or added.kind is added.VAR_KEYWORD


@only(ONE_PER_CLASS)
def test_defaults_and_groups_are_exactly_those_of_torch(run, algorithm):
    params = run.new_params()
    got, want = algorithm.fused_class(params), algorithm.torch_class(params)
    assert isinstance(got, algorithm.torch_class)
    assert got.defaults == want.defaults
    assert got.state_dict()["param_groups"] == want.state_dict()["param_groups"]


@cases("dtype", [torch.float32, torch.complex64])
@cases("flags", [{}, {"foreach": True}, {"foreach": False}, {"fused": True}, {"fused": False}])
@only(ONE_PER_CLASS, "uneven_pair")
def test_implementation_flags_change_no_result_and_add_no_key(uneven_pair, flags, dtype):
    for run in uneven_pair:
        run.start(run.new_params(dtype=dtype), **flags)
    uneven_pair.check_checkpoint()
    uneven_pair.lockstep(4)


def test_the_rest_of_torch_optim_is_re_exported():
    ours = {algorithm.class_name for algorithm in ONE_PER_CLASS}
    assert set(fused_optim.__all__) >= {*torch.optim.__all__, "reference"}
    for name in torch.optim.__all__:
        assert (getattr(fused_optim, name) is getattr(torch.optim, name)) == (name not in ours)


@cases("name", ["lr_scheduler", "optimizer", "swa_utils"])
def test_submodules_of_torch_optim_can_be_imported_from_ours(name):
    module = importlib.import_module(f"fused_optim.{name}")
    assert module is importlib.import_module(f"torch.optim.{name}")
    assert module is getattr(fused_optim, name)


def test_scheduler_drives_learning_rate_and_momentum(pair):
    for run in pair:
        run.start()
        cycle = bool({"momentum", "betas"} & run.opt.defaults.keys())
        scheduler = lr_scheduler.OneCycleLR(run.opt, 0.2, total_steps=10, cycle_momentum=cycle)
        for _ in range(6):
            run.step()
            scheduler.step()
    pair.check()


def one_cycle(opt):
    return lr_scheduler.OneCycleLR(opt, max_lr=0.01, total_steps=20)


def cyclic(opt):
    return lr_scheduler.CyclicLR(opt, base_lr=1e-3, max_lr=0.01, step_size_up=4)


@only(taking("betas", ONE_PER_CLASS) + taking("momentum", ONE_PER_CLASS))
@cases("make", [one_cycle, cyclic])
def test_scheduler_cycles_a_momentum_that_began_at_its_default(algorithm, device, make):
    UnevenPair(replace(algorithm, settings={}), device).follow_schedule([make])


def test_closure_and_hooks_run_once_around_the_update(pair):
    def scenario(run):
        calls = []

        def closure():
            calls.append(("closure", torch.is_grad_enabled()))
            run.opt.zero_grad(set_to_none=True)
            sum(p.pow(4).sum() for p in run.params).backward()
            return "the loss"

        run.warm_up()
        with (
            run.opt.register_step_pre_hook(lambda *_: calls.append("pre")),
            run.opt.register_step_post_hook(lambda *_: calls.append("post")),
        ):
            assert run.opt.step(closure) == "the loss"
            assert calls == ["pre", ("closure", True), "post"]
            run.record()
            calls.clear()
            with (
                register_optimizer_step_pre_hook(lambda *_: calls.append("global pre")),
                register_optimizer_step_post_hook(lambda *_: calls.append("global post")),
                torch.no_grad(),
            ):
                assert run.opt.step(closure=closure) == "the loss"
        assert run.opt.step() is None
        assert calls == ["global pre", "pre", ("closure", True), "post", "global post"]

    for run in pair:
        scenario(run)
    for run in pair:
        run.record()
    pair.check()


@only(ONE_PER_CLASS)
@cases("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_a_global_hook_alone_is_called(run, register):
    run.warm_up()
    seen = []
    with register(lambda opt, *_: seen.append(opt)):
        run.step()
    assert seen == [run.opt]


@only(ONE_PER_CLASS, "pair")
@cases("overrides_step", [False, True])
def test_subclass_fires_each_hook_once(pair, overrides_step):
    class Inheriting(pair.algorithm.fused_class):
        pass

    class Overriding(Inheriting):
        def step(self, closure=None):
            return super().step(closure)

    pair.torch.warm_up()
    run, calls = pair.ours, []
    subclass = Overriding if overrides_step else Inheriting
    run.opt = subclass(run.new_params(), **pair.algorithm.settings)
    run.opt.register_step_post_hook(lambda *_: calls.append("post"))
    run.record()
    run.step(3)
    assert calls == ["post"] * 3
    pair.check()


@only(ONE_PER_CLASS, "pair")
def test_methods_work_on_a_wrapper_that_only_forwards_reads(pair):
    """As Lightning's does: it takes on the optimizer's class, but not its attributes."""

    class Forwarding:
        def __init__(self, optimizer):
            self.__class__ = type("Wrapper", (Forwarding, type(optimizer)), {})
            self.wrapped = optimizer

        def __getattr__(self, name):
            return getattr(self.wrapped, name)

    for run in pair:
        run.start()
    pair.ours.opt = Forwarding(pair.ours.opt)
    for run in pair:
        run.step(2)
    pair.ours.opt = pair.ours.opt.wrapped
    for run in pair:
        run.step()
    pair.check()


@only(ONE_PER_CLASS)
def test_optimizer_looks_as_frameworks_expect(run):
    run.start()
    assert inspect.isfunction(run.opt.step.__func__)  # schedulers wrap it
    assert not hasattr(run.opt, "train")  # Transformers would call these
    assert not hasattr(run.opt, "eval")


@only(named("adam"))
def test_profiler_sees_step_and_zero_grad(run):
    run.warm_up()
    with torch.autograd.profiler.profile() as profile:
        run.opt.step()
        run.opt.zero_grad()
    names = [event.name for event in profile.function_events]
    assert names.count("Optimizer.step#Adam.step") == 1
    assert names.count("Optimizer.zero_grad#Adam.zero_grad") == 1


@only(ONE_PER_CLASS)
@cases("overrides_step", [False, True])
def test_profiler_names_a_subclass_once(run, overrides_step):
    class Mine(run.algorithm.fused_class):
        if overrides_step:

            def step(self, closure=None):
                return super().step(closure)

    run.opt = Mine(run.new_params())
    run.set_grads()
    with torch.autograd.profiler.profile() as profile:
        run.opt.step()
    labels = [event.name for event in profile.function_events if "Optimizer" in event.name]
    assert labels == ["Optimizer.step#Mine.step"]


@only(named("sgd_momentum", "adagrad"))
def test_hooks_fire_once_where_the_code_of_torch_takes_over(run):
    run.build(run.new_params(), use_torch=True)  # makes torch wrap the step of its own class
    run.start(weight_decay=0)
    calls = []
    with (
        run.opt.register_step_pre_hook(lambda *_: calls.append("pre")),
        register_optimizer_step_post_hook(lambda *_: calls.append("global post")),
    ):
        run.step(layout=torch.Tensor.to_sparse)
    assert calls == ["pre", "global post"]


@only(named("adamw"))
def test_pre_hook_can_replace_the_closure(run):
    run.warm_up()
    run.opt.register_step_pre_hook(lambda opt, args, kwargs: (args, {"closure": lambda: "new"}))
    assert run.opt.step(closure=lambda: "old") == "new"


@only(named("adamw", "sgd_nesterov"), "pair")
def test_step_inside_torch_compile(pair):
    torch.compiler.reset()
    for run in pair:
        run.start(run.new_params([(37,)]))
        step = run.opt.step if run.is_torch else torch.compile(run.opt.step, backend="eager")
        for _ in range(3):
            run.set_grads()
            step()
            run.record()
    pair.check()


@only(named("adamw", "sgd_nesterov"))
def test_forked_child_can_step_shared_parameters(algorithm):
    pair = Pair(algorithm)
    with threads(2):
        for run in pair:
            run.warm_up([p.share_memory_() for p in run.new_params([(140_001,)])])
            run.set_grads()
        pair.torch.apply()
        assert_succeeds_in_a_child(pair.ours.opt.step)
    pair.ours.record()
    pair.check(state=False)
