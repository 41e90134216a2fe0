"""Saving, loading and copying, also to and from torch."""

import copy

import pytest
import torch
from torch import nn

from tests.algorithms import ONE_PER_CLASS, named, taking, with_buffers, with_step_count
from tests.exact import check_steps
from tests.harness import NARROW, Run, buffer_keys, cases, only, pickled, through_disk
from tests.layouts import channels_last


@cases("dtype", [torch.float32, *NARROW])
@cases("saved_after", [0, 3])
def test_resumed_run_is_bit_identical(algorithm, device, dtype, saved_after):
    straight, resumed = Run(algorithm, device), Run(algorithm, device)
    for run in (straight, resumed):
        run.start(run.new_params(dtype=dtype))
        run.step(saved_after)
    params = [nn.Parameter(p.detach().clone()) for p in resumed.params]
    resumed.resume(params, through_disk(resumed.opt.state_dict()))
    for run in (straight, resumed):
        run.step(3)
    assert not any(map(torch.equal, straight.history[0], straight.history[-1]))
    assert resumed.stored_bits() == straight.stored_bits()


@pytest.mark.parametrize("torch_first", [True, False], ids=["from_torch", "to_torch"])
def test_checkpoints_are_interchangeable_with_torch(pair, torch_first):
    for run in pair:
        run.warm_up(use_torch=torch_first)
        run.step(skip=[0])
        checkpoint = through_disk(run.opt.state_dict())
        run.resume(run.params, checkpoint, use_torch=not torch_first)
        run.step(2)
    pair.check()


@only(ONE_PER_CLASS)
@cases("dtype", NARROW)
def test_16_bit_checkpoint_of_torch_resumes(run, dtype):
    """Torch keeps float16 state for float16, and no step count for SGD."""
    run.warm_up(run.new_params(dtype=dtype), use_torch=True, lr=0.01)
    run.resume(run.params, through_disk(run.opt.state_dict()), lr=0.01)
    check_steps(run, 2)


def test_checkpoint_settings_replace_constructor_settings(pair):
    for run in pair:
        run.warm_up(weight_decay=0.3, maximize=True)
        run.resume(run.params, through_disk(run.opt.state_dict()), lr=9.0)
        run.step(2)
    pair.check()


def test_old_checkpoint_with_integer_steps_and_fewer_keys(pair):
    newer = ["maximize", "foreach", "differentiable", "decoupled_weight_decay"]
    for run in pair:
        run.warm_up()
        checkpoint = through_disk(run.opt.state_dict())
        for state in checkpoint["state"].values():
            if "step" in state:
                state["step"] = int(state["step"])
        for key in [*newer, "capturable", "fused"]:
            checkpoint["param_groups"][0].pop(key, None)
        run.resume(run.params, checkpoint)
        run.step(2)
    pair.check()


def test_load_state_dict_mid_run_rewinds(pair):
    for run in pair:
        run.warm_up()
        checkpoint = through_disk(run.opt.state_dict())
        run.opt.param_groups[0]["lr"] = 0.2
        run.step(3)
        run.opt.load_state_dict(checkpoint)
        run.step(2)
        run.opt.param_groups[0]["lr"] = 0.01  # loading made new group dicts
        run.step()
    pair.check()


@only(with_buffers(ONE_PER_CLASS), "pair")
def test_checkpoint_takes_on_the_layout_of_a_channels_last_model(pair):
    for run in pair:
        run.warm_up()
        params = [nn.Parameter(channels_last(p.detach().clone())) for p in run.params]
        run.resume(params, through_disk(run.opt.state_dict()))
        run.step(2)
    pair.check()
    for p, state in pair.ours.opt.state.items():
        assert {state[key].stride() for key in buffer_keys(state)} == {p.stride()}


@only(with_step_count(ONE_PER_CLASS))
def test_step_count_lives_beside_its_parameter_but_is_saved_on_the_cpu(run):
    run.warm_up()
    saved = run.opt.state_dict()["state"]
    assert {state["step"].device.type for state in saved.values()} == {"cpu"}
    assert {state["step"].device.type for state in run.opt.state.values()} == {run.device.type}


@pytest.mark.cuda
@cases(
    ("algorithm", "flag"),
    [(a, "capturable") for a in taking("capturable", ONE_PER_CLASS)]
    + [(a, "fused") for a in named("adam", "adamw")],
)
def test_step_count_is_saved_on_the_gpu_where_torch_keeps_it_there(algorithm, flag):
    run = Run(algorithm, "cuda")
    run.warm_up(**{flag: True})
    assert all(state["step"].is_cuda for state in run.opt.state_dict()["state"].values())


@only(ONE_PER_CLASS)
def test_hooks_see_the_whole_checkpoint(run):
    run.warm_up()
    seen = []
    run.opt.register_state_dict_post_hook(lambda _, saved: seen.append(set(saved["state"][0])))
    run.opt.register_load_state_dict_pre_hook(lambda _, saved: seen.append(set(saved["state"][0])))
    run.opt.register_load_state_dict_post_hook(
        lambda opt: seen.append(set(opt.state[run.params[0]]))
    )
    checkpoint = run.opt.state_dict()
    run.opt.load_state_dict(checkpoint)
    assert seen == [set(run.algorithm.state_keys)] * 3
    assert set(checkpoint["state"][0]) == set(run.algorithm.state_keys)


def by_pickle(run, options):
    run.opt = pickled(run.opt)


def by_deepcopy(run, options):
    run.opt = copy.deepcopy(run.opt)


def by_own_checkpoint(run, options):
    run.resume(run.params, through_disk(run.opt.state_dict()))


def by_torch_checkpoint(run, options):
    """It knows nothing of the options, and must not switch them off."""
    checkpoint = through_disk(run.opt.state_dict())
    checkpoint["param_groups"] = run.algorithm.build_torch(run.params).state_dict()["param_groups"]
    run.resume(run.params, checkpoint, **options)


each_option = cases(
    ("algorithm", "options"),
    [(algorithm, {"stochastic_rounding": False}) for algorithm in ONE_PER_CLASS]
    + [(algorithm, {"bias_correction": False}) for algorithm in named("adam", "adamw")],
)


@each_option
@cases("carry_over", [by_pickle, by_deepcopy, by_own_checkpoint, by_torch_checkpoint])
def test_added_options_survive(algorithm, device, options, carry_over):
    default, straight, carried = (Run(algorithm, device) for _ in range(3))
    for run in (default, straight, carried):
        run.warm_up(run.new_params(dtype=torch.bfloat16), **({} if run is default else options))
    carry_over(carried, options)
    for run in (default, straight, carried):
        run.step(2)
    assert carried.stored_bits() == straight.stored_bits() != default.stored_bits()


@each_option
def test_added_options_reach_a_group_added_later(run, options):
    run.start(run.new_params(dtype=torch.bfloat16), **options)
    run.opt.add_param_group({"params": run.new_params(dtype=torch.bfloat16)})
    assert options.items() <= run.opt.param_groups[1].items()
