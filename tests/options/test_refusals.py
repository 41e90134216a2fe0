"""What cannot be right is refused with the reason, before anything is written."""

from math import nan

import pytest
import torch

from tests.algorithms import BY_NAME
from tests.forking import assert_succeeds_in_a_child
from tests.harness import Run, cases, through_disk
from tests.layouts import broadcast, with_gaps
from tests.optimizers.test_bad_input import NAME, assert_refused, freed, freed_view
from tests.options.formats import EVERYTHING, SHAPES, each_class, started

ADAM = BY_NAME["adam"]
INVALID = [
    *({"max_grad_norm": value} for value in (0, -1.0, nan, True, "1")),
    *({"ema_decay": value} for value in (1, -0.1, nan, True)),
    *({"state_dtype": value} for value in (torch.float16, torch.uint8, "int4", 8)),
    {"skip_nonfinite": "yes"},
    {"master_weights": torch.float32},
    {"state_dtype": torch.int8, "stochastic_rounding": False},
]


@cases("options", INVALID)
@each_class
def test_invalid_option_by_any_door(algorithm, options):
    run, name = started(algorithm, "cpu", shapes=[(3,)]), next(iter(options))
    with pytest.raises(ValueError, match=name):
        algorithm.build(run.params, **options)
    group = {"params": run.new_params(), **options}
    with pytest.raises(ValueError, match=name):
        algorithm.build([dict(group)])
    assert_refused(run, name, error=ValueError, action=lambda: run.opt.add_param_group(group))
    saved = run.opt.state_dict()
    saved["param_groups"][0] |= options
    assert_refused(run, name, error=ValueError, action=lambda: run.opt.load_state_dict(saved))


@each_class
def test_master_weights_on_float16(run):
    params = run.new_params(dtype=torch.bfloat16) + run.new_params([(3,)], torch.float16)
    with pytest.raises(ValueError, match=r"needs bfloat16.*Cast the model"):
        run.start(params, master_weights=True)
    params[3].requires_grad_(False)
    run.start(params, master_weights=True)
    params[3].requires_grad_(True)
    run.set_grads()
    assert_refused(run, "parameter 3", "master_weights needs bfloat16")


@cases("name", ["max_grad_norm", "ema_decay", "master_weights", "state_dtype"])
@each_class
def test_addition_is_not_dropped_where_torchs_code_runs(run, name):
    run.start(run.new_params(dtype=torch.bfloat16), differentiable=True, **{name: EVERYTHING[name]})
    run.set_grads()
    assert_refused(run, name, "differentiable=True")


@each_class
def test_ema_weights_without_ema_decay(run):
    run.warm_up()
    assert_refused(run, "ema_decay", action=run.opt.ema_weights().__enter__)


def with_a_victim(device):
    """A run and the state to damage. Before it comes a parameter that is about to get state."""
    run = Run(ADAM, device)
    params = run.new_params([(5,), (70,), SHAPES[0], (9,)], torch.bfloat16)
    run.start(zip(["late", "first", "head.weight", "last"], params, strict=True), **EVERYTHING)
    run.step(2, skip=[0])
    run.set_grads()
    return run, run.opt.state[params[2]]


def shorter(tensor):
    return tensor[:-1].clone()


def on_meta(tensor):
    return tensor.to("meta")


def as_list(tensor):
    return tensor.tolist()


def harm(state, key, damage):
    """A key such as "exp_avg.codes" means a part of 8-bit state."""
    name, _, part = key.partition(".")
    holder, key = (vars(state[name]), part) if part else (state, name)
    holder[key] = damage(holder[key])
    return repr(name)


ARRAYS = ["exp_avg.codes", "exp_avg_sq.codes", "exp_avg_sq.scales", "master_bits", "ema"]
DAMAGE = [shorter, freed, freed_view, broadcast, on_meta, as_list, torch.Tensor.double]


@cases(
    ("key", "damage"),
    [
        *((key, damage) for key in ARRAYS for damage in DAMAGE),
        ("exp_avg.codes", with_gaps),
        ("exp_avg.scales", with_gaps),
        ("exp_avg", shorter),
        ("ema_step", freed),
        ("ema_step", str),
    ],
)
def test_damaged_state(device, key, damage):
    run, state = with_a_victim(device)
    assert_refused(run, NAME, harm(state, key, damage))


def test_count_of_several_numbers(device):
    run, state = with_a_victim(device)
    state["ema_step"] = state["ema_step"].repeat(2)
    assert_refused(run, NAME, "'ema_step'")


@cases("key", ["exp_avg", "master_bits", "ema"])
def test_checkpoint_with_an_array_of_another_shape(device, key):
    run, _ = with_a_victim(device)
    saved = through_disk(run.opt.state_dict())
    saved["state"][2][key] = shorter(saved["state"][2][key])
    assert_refused(
        run, NAME, repr(key), error=ValueError, action=lambda: run.opt.load_state_dict(saved)
    )


def first_row(tensor):
    return tensor[:1].clone()


@cases("damage", [first_row, freed])
class TestDamagedStateOutsideAStep:
    """In a child, since torch may crash on freed memory."""

    def refuse(self, key, damage, action):
        def work():
            run, state = with_a_victim("cpu")
            assert_refused(run, NAME, harm(state, key, damage), action=lambda: action(run.opt))

        assert_succeeds_in_a_child(work)

    def test_average_is_not_swapped_in(self, damage):
        self.refuse("ema", damage, lambda opt: opt.ema_weights().__enter__())

    def test_scales_are_not_exported(self, damage):
        self.refuse("exp_avg.scales", damage, lambda opt: opt.state_dict())
