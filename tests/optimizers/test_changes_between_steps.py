"""Users and frameworks replace anything at any time, so nothing may be cached between steps."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn

from tests.algorithms import named, with_buffers, with_step_count
from tests.harness import SHAPES, WIDE, assert_close, buffer_keys, cases, only, pickled
from tests.layouts import off_alignment, reverse_strides, with_gaps


def test_gradients_refilled_in_place_then_reallocated(pair):
    for run in pair:
        run.start()
        for set_to_none in [False, False, False, True, True, False]:
            run.old_grads += [p.grad for p in run.params]
            run.opt.zero_grad(set_to_none=set_to_none)
            sum((p * run.values(p.shape)).sum() for p in run.params).backward()
            run.apply()
    pair.check()


def test_model_converted_to_channels_last(pair):
    for run in pair:
        run.warm_up()
        nn.ParameterList(run.params).to(memory_format=torch.channels_last)
        run.step(2)
    pair.check()


def test_model_cast_with_its_state(pair):
    for run in pair:
        run.warm_up()
        for dtype in [torch.float64, torch.float32]:
            nn.ParameterList(run.params).to(dtype)
            for state in run.opt.state.values():
                state.update({key: state[key].to(dtype) for key in buffer_keys(state)})
            run.step(2)
    pair.check_state()
    pair.check_weights()


def test_weights_overwritten_in_place(pair):
    for run in pair:
        run.warm_up()
        model = nn.ParameterList(run.params)
        model.load_state_dict({str(i): run.values(shape) for i, shape in enumerate(SHAPES)})
        run.step()
        run.params[0].data.clamp_(-0.1, 0.1)  # through .data: no version change
        run.step()
    pair.check()


@only(with_buffers(), "pair")
@cases("layout", [torch.clone, reverse_strides, with_gaps, off_alignment])
def test_state_tensor_replaced(pair, layout):
    for run in pair:
        run.warm_up()
        state = run.opt.state[run.params[0]]
        for key in sorted(buffer_keys(state)):  # a mean before its square
            run.step(2)
            run.retire(state[key])
            state[key] = layout(state[key] * 0.5)
        run.step(2)
    pair.check()


@only(with_buffers(), "pair")
@cases("how", ["clear", "rebind", "delete_one", "clear_one", "replace_one"])
@pytest.mark.usefixtures("poisoned_allocations")
def test_state_reset(pair, how):
    for run in pair:
        run.warm_up()
        opt, p = run.opt, run.params[1]
        state = opt.state[p]
        run.step(2)
        for key in buffer_keys(state):
            run.retire(state[key])
        if how == "clear":
            opt.state.clear()
        elif how == "rebind":
            opt.state = defaultdict(dict)
        elif how == "delete_one":
            del opt.state[p]
        elif how == "clear_one":
            state.clear()
        else:
            opt.state[p] = {}
        run.step(2)
    pair.check()


@only(with_step_count(), "pair")
@cases("how", ["fill", torch.float32, torch.float64, torch.int64])
def test_step_count_edited(pair, how):
    for run in pair:
        run.warm_up()
        state = run.opt.state[run.params[1]]
        for value in [0, 500]:
            run.step(2)
            if how == "fill":
                state["step"].fill_(value)
            else:
                state["step"] = torch.tensor(value, dtype=how)
        run.step(2)
    pair.check()


@only(named("adam"), "pair")
def test_foreign_entries_among_the_state_of_many_parameters(pair):
    """The prefetcher looks through all of the state, and must not trust it."""
    for run in pair:
        run.warm_up(run.new_params([(3,)] * 70))
        run.opt.state[run.params[1]].update({f"note {n}": torch.ones(()) for n in range(300)})
        run.opt.state[run.params[40]].update(name="bias", mask=torch.ones(3).to_sparse())
        run.opt.state.update(
            {"version": 2, None: {"sizes": [1]}, torch.empty(1, device="meta"): {}}
        )
        run.step(2)
    ours, theirs = pair
    for got, want in zip(ours.params, theirs.params, strict=True):
        assert_close(got, want)


def test_parameter_list_reordered_shortened_and_extended(pair):
    for run in pair:
        run.warm_up(run.new_params([(9,)] * 3))
        group = run.opt.param_groups[0]
        group["params"].reverse()
        run.step(2)
        run.retire(group["params"].pop())  # still has its gradient
        run.step(2)
        group["params"] = run.new_params([(9,)]) + group["params"]
        run.step(2)
    pair.check()


def test_group_added_and_removed(pair):
    for run in pair:
        run.warm_up()
        run.opt.add_param_group({"params": run.new_params([(11,)]), "lr": 0.2})
        run.step(3)
        for p in run.opt.param_groups.pop(0)["params"]:
            run.retire(p)
        run.step(2)
    pair.check()


def test_group_settings_edited(pair):
    edits = [
        *[("weight_decay", value) for value in (0.4, 0)],
        *[("lr", value) for value in (0, torch.tensor(0.125), 0.1)],
        *[("betas", value) for value in ((0.5, 0.6), [0.7, 0.8])],
        ("eps", 0.3),
        *[("momentum", value) for value in (0, 0.4)],
        ("dampening", 0.5),
        ("nesterov", False),
        *[(key, 0.5) for key in ("alpha", "rho", "lr_decay")],
        ("amsgrad", False),
        ("maximize", True),
    ]
    if pair.algorithm.class_name == "RMSprop" and "momentum" not in pair.algorithm.settings:
        edits.remove(("momentum", 0.4))  # torch cannot add that buffer later
    for run in pair:
        run.warm_up([{"params": [p]} for p in run.new_params()], weight_decay=0)
        group = run.opt.param_groups[1]
        for key, value in edits:
            if key in group:
                group[key] = value
                run.step()
    pair.check()


def test_parameter_frozen_then_unfrozen(pair):
    for run in pair:
        run.warm_up()
        run.params[1].requires_grad_(False)
        run.apply()  # a leftover gradient still counts, as in torch
        run.step(2)
        run.params[1].requires_grad_(True)
        run.step(2)
    pair.check()


def new_state_tensors(run):  # Lightning's _optimizer_to_device, CPU offload
    for state in run.opt.state.values():
        state.update({key: value.clone() for key, value in state.items()})


def new_state_dicts(run):  # ZeroRedundancyOptimizer.load_state_dict
    for p in list(run.opt.state):
        run.opt.state[p] = copy.deepcopy(run.opt.state[p])


def new_storage(run):  # Module.to, FSDP1
    for p in run.params:
        p.data = p.data.clone()


def new_params_in_place(run):  # Accelerate with FSDP2
    for i, p in enumerate(run.params):
        fresh = run.opt.param_groups[0]["params"][i] = nn.Parameter(p.detach().clone())
        if p in run.opt.state:
            run.opt.state[fresh] = run.opt.state.pop(p)


def forget_one_state(run):
    run.opt.state.pop(run.params[0], None)


def rewind_step(run):
    for state in run.opt.state.values():
        if "step" in state:
            state["step"].fill_(1)


def edit_settings(run):
    run.opt.param_groups[0].update(lr=0.02, weight_decay=0.0, maximize=True)


def add_group(run):
    run.opt.add_param_group({"params": run.new_params([(9,)], run.params[0].dtype), "lr": 0.03})


def reload_own_state(run):  # Accelerate's prepare
    run.load(run.opt.state_dict())


@cases(
    "meddle",
    [
        *(new_state_tensors, new_state_dicts, new_storage, new_params_in_place),
        *(forget_one_state, rewind_step, edit_settings, add_group, reload_own_state),
    ],
)
def test_checkpoint_still_matches_torch_after(uneven_pair, meddle):
    uneven_pair.start(torch.float64)
    uneven_pair.step(4)
    for run in uneven_pair:
        meddle(run)
    uneven_pair.lockstep(2)


@cases("dtype", WIDE)
@cases("duplicate", [copy.deepcopy, pickled])
def test_copied_optimizer_is_independent_of_the_original(uneven_pair, duplicate, dtype):
    uneven_pair.start(dtype)
    uneven_pair.step(4)
    for run in uneven_pair:
        for p in run.params:
            for tensor in [p, *run.opt.state.get(p, {}).values()]:
                run.retire(tensor)
        run.opt = duplicate(run.opt)
    uneven_pair.lockstep(2)
    uneven_pair.check()
