"""Saving, loading and copying, in every format."""

import copy

import torch
from torch import nn

from fused_optim._options import Options
from tests.algorithms import BY_NAME, ONE_PER_CLASS, named
from tests.exact import flat, spacing
from tests.harness import TOLERANCE, Run, assert_close, bits, cases, only, pickled, through_disk
from tests.layouts import channels_last, with_gaps
from tests.options.formats import (
    EVERYTHING,
    FORMATS,
    SHAPES,
    assert_same_future,
    each_class,
    saved_states,
    started,
    weight_bits,
)
from tests.options.stepwise import check_steps, expected_dtype

ADAM = BY_NAME["adam"]
each_format = cases(("dtype", "options"), FORMATS)
each_class_and_coded_adam = only([*ONE_PER_CLASS, ADAM])


def resumed(run, layout=torch.clone, is_torch=False, **options):
    other = Run(run.algorithm, run.device, is_torch)
    params = [nn.Parameter(layout(p.detach())) for p in run.params]
    other.resume(params, through_disk(run.opt.state_dict()), **options)
    return other


@each_format
@each_class_and_coded_adam
def test_resuming_is_exact(algorithm, device, dtype, options):
    run = started(algorithm, device, dtype, **options)
    run.step(2)
    before = run.stored_bits()
    other = resumed(run, **options)
    assert other.stored_bits() == run.stored_bits() == before
    assert_same_future(run, other)


@each_format
@each_class_and_coded_adam
def test_torchs_checkpoint_loads_into_any_format(algorithm, device, dtype, options):
    theirs = Run(algorithm, device, is_torch=True)
    theirs.warm_up(theirs.new_params(SHAPES, dtype))
    ours = resumed(theirs, **options)
    for param, got, want in zip(
        ours.params, *map(saved_states, (ours.opt, theirs.opt)), strict=True
    ):
        for name in algorithm.buffers:
            held = expected_dtype(algorithm, name, param, options.get("state_dtype"))
            exact = flat([want[name]])
            if held is torch.int8:
                error = 8 * spacing(exact, torch.bfloat16) + abs(exact).max() * 2**-15
                assert (abs(flat([got[name]]) - exact) <= error).all()
            else:
                assert bits(got[name]) == bits(want[name].to(held))
    ours.rng.manual_seed(1)
    check_steps(ours, 1)


@each_format
@each_class_and_coded_adam
def test_torch_resumes_from_any_format(algorithm, device, dtype, options):
    ours = started(algorithm, device, dtype, **options)
    ours.step(2)
    theirs = resumed(ours, is_torch=True)
    for got, want in zip(saved_states(theirs.opt), saved_states(ours.opt), strict=True):
        assert {type(value) for value in want.values()} <= {torch.Tensor}
        for name in algorithm.buffers:
            assert bits(got[name]) == bits(want[name].to(dtype))
    ours.opt.param_groups[0]["max_grad_norm"] = None
    theirs.rng.set_state(ours.rng.get_state())
    for run in (ours, theirs):
        run.step()
    for p, q in zip(theirs.params, ours.params, strict=True):
        assert_close(p, q, tolerance=TOLERANCE[dtype])


@each_class
def test_checkpoint_survives_a_stay_in_torchs_class(algorithm, device):
    run = started(algorithm, device, torch.bfloat16, **EVERYTHING)
    run.step(2)
    back = resumed(resumed(run, is_torch=True), **EVERYTHING)
    assert weight_bits(back) == weight_bits(run)
    check_steps(back, 1)


@cases("layout", [channels_last, with_gaps])
@only(named("adam", "sgd_momentum"))
def test_checkpoint_loads_into_another_layout(algorithm, device, layout):
    options = EVERYTHING | {"max_grad_norm": None}
    run = started(algorithm, device, torch.bfloat16, [(9, 8, 7, 10)], **options)
    run.step()
    other = resumed(run, layout, **options)
    for key, value in saved_states(run.opt)[0].items():
        assert bits(saved_states(other.opt)[0][key]) == bits(value), key
    check_steps(other, 1)


@each_class
def test_only_changed_options_are_group_keys(algorithm):
    def added_keys(**options):
        (group,) = started(algorithm, "cpu", **options).opt.state_dict()["param_groups"]
        return {key: group[key] for key in group.keys() & Options.__optional_keys__}

    assert added_keys(max_grad_norm=None, skip_nonfinite=False, state_dtype=None) == {}
    for name, value in EVERYTHING.items():
        assert added_keys(**{name: value}) == {name: "int8" if value is torch.int8 else value}


@each_class
def test_hyperparameters_follow_the_checkpoint_and_storage_the_constructor(algorithm, device):
    run = started(algorithm, device, ema_decay=0.5, state_dtype=torch.bfloat16)
    run.step()
    other = resumed(run, **EVERYTHING)
    other.settings |= {"ema_decay": 0.5}
    assert other.opt.param_groups[0].items() >= other.settings.items()
    check_steps(other, 1)


def test_storage_that_the_constructor_leaves_open_follows_each_checkpoint(device):
    other = started(ADAM, device, torch.bfloat16)
    for state_dtype in (torch.int8, torch.float32):
        run = started(ADAM, device, torch.bfloat16, state_dtype=state_dtype, master_weights=True)
        run.step()
        other.opt.load_state_dict(through_disk(run.opt.state_dict()))
        assert other.opt.param_groups[0].items() >= run.settings.items()


def test_master_bits_can_be_dropped_at_a_resume(device):
    run = started(ADAM, device, torch.bfloat16, master_weights=True, stochastic_rounding=False)
    run.step()
    other = resumed(run, master_weights=False, state_dtype="int8")
    assert not any("master_bits" in state for state in other.opt.state.values())
    other.settings["state_dtype"] = torch.int8
    check_steps(other, 1)


@cases("dtype", [torch.float32, torch.bfloat16, torch.int8])
@cases("spell", [str, lambda dtype: str(dtype).removeprefix("torch.")])
def test_state_dtype_by_name(device, dtype, spell):
    by_dtype, by_name = (started(ADAM, device, state_dtype=d) for d in (dtype, spell(dtype)))
    assert_same_future(by_dtype, by_name)
    assert by_name.opt.state_dict()["param_groups"] == by_dtype.opt.state_dict()["param_groups"]


@cases("option", ["ema_decay", "master_weights"])
def test_option_that_was_off_when_saved_can_be_switched_on_again(device, option):
    run = started(ADAM, device, torch.bfloat16, **EVERYTHING)
    run.step(2)
    run.opt.param_groups[0][option] = {"ema_decay": None, "master_weights": False}[option]
    other = resumed(run, **EVERYTHING)
    other.opt.param_groups[0][option] = EVERYTHING[option]
    other.step()
    check_steps(other, 1)


@cases("duplicate", [pickled, copy.deepcopy])
@each_class_and_coded_adam
def test_copy_goes_on_as_the_original(algorithm, device, duplicate):
    run = started(algorithm, device, torch.bfloat16, **EVERYTHING)
    run.step(layout=lambda grad: grad / 0)
    run.step(2)
    other = Run(algorithm, device)
    other.opt = duplicate(run.opt)
    assert other.opt.grad_norm == run.opt.grad_norm
    assert_same_future(run, other)
    other.step(layout=lambda grad: grad / 0)
    assert (run.opt.skipped_steps, other.opt.skipped_steps) == (1, 2)


@each_format
@each_class
def test_step_with_lr_zero_creates_all_state_and_keeps_the_weights(
    algorithm, device, dtype, options
):
    """That is how torch.distributed.checkpoint prepares an optimizer for loading."""
    trained = started(algorithm, device, dtype, **options)
    trained.step()
    run = started(algorithm, device, dtype, lr=0.0, **options)
    before = weight_bits(run)
    run.step(layout=torch.zeros_like)
    assert weight_bits(run) == before
    assert list(map(set, saved_states(run.opt))) == list(map(set, saved_states(trained.opt)))


def test_8_bit_checkpoint_loads_before_a_lazy_module_has_its_weights(device):
    run = started(ADAM, device, torch.float32, [(64, 64)], state_dtype=torch.int8)
    run.step(2)
    layer = nn.LazyLinear(64, bias=False, device=device)
    opt = ADAM.build(layer.parameters(), state_dtype=torch.int8)
    opt.load_state_dict(through_disk(run.opt.state_dict()))
    layer.load_state_dict({"weight": run.params[0]})
    run.step()
    layer.weight.grad = run.params[0].grad
    opt.step()
    assert torch.equal(layer.weight, run.params[0])
