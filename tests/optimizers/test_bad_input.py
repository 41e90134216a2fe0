"""A refusal says which parameter and why, and comes before anything is written."""

import pytest
import torch
from torch import nn

from tests.algorithms import ONE_PER_CLASS, named, with_buffers, with_step_count
from tests.forking import assert_succeeds_in_a_child
from tests.harness import Run, bits, cases, only, through_disk
from tests.layouts import off_alignment, with_gaps

NAME = "parameter 'head.weight'"


def start(run, shape=(4, 6), layout=torch.clone, **options):
    """Returns the parameter to damage. Around it are two with state, and one about to get some."""
    late, first, last = run.new_params([(3,), (70,), (5,)])
    victim = nn.Parameter(layout(run.values(shape)))
    groups = [[("late", late), ("first", first)], [("head.weight", victim), ("last", last)]]
    run.start([{"params": params} for params in groups], **options)
    run.step(2, skip=[0])
    run.set_grads()
    return victim


def describe(value):
    """In plain values only: printing a tensor whose storage is freed can crash."""
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if not torch.is_tensor(value):
        return repr(value)
    if hasattr(value, "codes"):
        return describe(vars(value))
    readable = not value.is_meta and (value.is_sparse or value.untyped_storage().nbytes() > 0)
    return value.dtype, tuple(value.shape), bits(value) if readable else None


def everything_in(run):
    state = run.opt.state
    params = [(describe(p), describe(p.grad), describe(state.get(p))) for p in run.params]
    groups = [describe({**group, "params": None}) for group in run.opt.param_groups]
    return params, groups, len(state)


def assert_refused(run, *fragments, error=RuntimeError, action=None):
    before = everything_in(run)
    try:
        (action or run.opt.step)()
    except Exception as caught:  # its traceback would print the arguments of every frame
        kind, message = type(caught), str(caught)
    else:
        kind, message = None, "nothing was refused"
    assert kind is error, message
    assert [fragment for fragment in fragments if fragment not in message] == [], message
    assert everything_in(run) == before, "the refusal came after a write"


def freed(tensor):
    copy = tensor.detach().clone()
    copy.untyped_storage().resize_(0)
    return copy


def freed_view(tensor):
    """Its address is not null, but its offset."""
    view = off_alignment(tensor.detach(), 64)
    view.untyped_storage().resize_(0)
    return view


BAD_BUFFERS = {
    "smaller": (lambda buffer: buffer[:2].clone(), "has shape (2, 6)"),
    "larger": (lambda buffer: buffer.repeat(2, 1), "has shape (8, 6)"),
    "reshaped": (lambda buffer: buffer.view(6, 4), "has shape (6, 4)"),
    "flat": (torch.flatten, "has shape (24,)"),
    "float64": (torch.Tensor.double, "has dtype torch.float64"),
    "bfloat16": (torch.Tensor.bfloat16, "has dtype torch.bfloat16"),
    "int32": (torch.Tensor.int, "has dtype torch.int32"),
    "complex": (torch.Tensor.cfloat, "has dtype torch.complex64"),
    "meta": (lambda buffer: buffer.to("meta"), "is on device meta"),
    "list": (torch.Tensor.tolist, "must be a tensor, not list"),
    "array": (lambda buffer: buffer.cpu().numpy(), "must be a tensor, not ndarray"),
    "expanded": (lambda buffer: buffer[:1].expand(4, 6), "share one memory location"),
    "freed": (freed, "has been freed"),
    "freed_view": (freed_view, "has been freed"),
}

BAD_COUNTS = {
    "two_numbers": (lambda count: count.repeat(2), "must be one number"),
    "empty": (lambda count: count.repeat(0), "must be one number"),
    "text": (lambda count: "2", "must be one number"),
    "meta": (lambda count: count.to("meta"), "must be one number"),
    "none": (lambda count: None, "lacks"),
    "freed": (freed, "has been freed"),
    "freed_view": (freed_view, "has been freed"),
}


@only(with_buffers(ONE_PER_CLASS))
@cases("damage", BAD_BUFFERS)
def test_bad_buffer(run, damage):
    spoil, cause = BAD_BUFFERS[damage]
    for key in run.algorithm.buffers:
        for layout in (torch.clone, with_gaps):
            victim = start(run, layout=layout)
            state = run.opt.state[victim]
            state[key] = spoil(state[key].contiguous())
            assert_refused(run, NAME, repr(key), cause)


@pytest.mark.cuda
@only(with_buffers(ONE_PER_CLASS))
def test_buffer_left_on_the_cpu(algorithm):
    run, key = Run(algorithm, "cuda"), algorithm.buffers[-1]
    victim = start(run)
    run.opt.state[victim][key] = run.opt.state[victim][key].cpu()
    assert_refused(run, NAME, repr(key), "is on device cpu")


@only(with_step_count(ONE_PER_CLASS))
@cases("damage", BAD_COUNTS)
def test_bad_step_count(run, damage):
    spoil, cause = BAD_COUNTS[damage]
    victim = start(run)
    run.opt.state[victim]["step"] = spoil(run.opt.state[victim]["step"])
    assert_refused(run, NAME, "'step'", cause)


@only(with_step_count(ONE_PER_CLASS))
def test_missing_state_key(run):
    for key in ("step", run.algorithm.buffers[0]):
        victim = start(run)
        del run.opt.state[victim][key]
        assert_refused(run, NAME, f"lacks {key!r}")


@only(with_buffers(ONE_PER_CLASS))
def test_state_that_is_no_dict(run):
    victim = start(run)
    run.opt.state[victim] = ["exp_avg"]
    assert_refused(run, NAME, "must be a dict, not list")


@only([*ONE_PER_CLASS, *named("sgd")])
@cases("free", [freed, freed_view])
@cases("what", ["parameter", "gradient"])
def test_freed_storage(run, what, free):
    victim = start(run)
    tensor = victim if what == "parameter" else victim.grad
    tensor.data = free(tensor)
    assert_refused(run, NAME, f"the {what} has been freed")


@only(with_buffers())
@cases("shape", [(4, 5), (5, 6)])
def test_parameter_resized_without_its_state(run, shape):
    victim = start(run)
    victim.data = run.values(shape)
    run.set_grads()
    assert_refused(run, NAME, "has shape (4, 6)", str(shape))


@only(with_buffers(ONE_PER_CLASS))
def test_parameter_cast_without_its_state(run):
    victim = start(run)
    victim.grad, victim.data = None, victim.data.double()
    run.set_grads()
    assert_refused(run, NAME, "has dtype torch.float32", "torch.float64")


@only([*ONE_PER_CLASS, *named("sgd")])
def test_gradient_of_another_shape(run):
    victim = start(run)
    victim.grad.data = run.values((2, 6))
    assert_refused(run, NAME, "the gradient has shape (2, 6)")


@only(ONE_PER_CLASS)
def test_parameter_whose_elements_share_memory(run):
    victim = start(run)
    victim.data = victim.data[:1].expand(4, 6)
    assert_refused(run, NAME, "share one memory location")


@only(ONE_PER_CLASS)
def test_sparse_gradient_with_weight_decay(run):
    victim = start(run)
    victim.grad = victim.grad.to_sparse()
    assert_refused(run, NAME, "sparse gradients")


@only(named("adam"))
def test_parameter_without_a_name_is_named_by_its_place(run):
    run.warm_up([{"params": run.new_params()} for _ in range(2)])
    run.opt.state[run.params[5]]["exp_avg"] = run.values((1,))
    assert_refused(run, "parameter 2 of group 1")


@only(named("sgd_momentum", "adagrad"))
@cases("what", ["parameter", "buffer"])
def test_freed_storage_beside_a_sparse_gradient(algorithm, what):
    run = Run(algorithm)
    victim = start(run, weight_decay=0)
    victim.grad = victim.grad.to_sparse()
    tensor = victim if what == "parameter" else run.opt.state[victim][run.algorithm.buffers[0]]
    tensor.data = freed(tensor)
    assert_succeeds_in_a_child(lambda: assert_refused(run, NAME, "has been freed"))


@only(named("adagrad"))
def test_bad_step_count_beside_a_sparse_gradient(run):
    victim = start(run, weight_decay=0)
    victim.grad = victim.grad.to_sparse()
    run.opt.state[victim]["step"] = "2"
    assert_refused(run, NAME, "'step'", "must be one number")


@cases(
    ("algorithm", "grad_layout"),
    [(algorithm, layout) for algorithm in ONE_PER_CLASS for layout in (torch.clone, with_gaps)]
    + [(algorithm, torch.Tensor.to_sparse) for algorithm in named("sgd", "adagrad")],
)
def test_setting_that_is_missing_or_no_number(run, grad_layout):
    """Whichever way the group's only gradient goes: in place, through a copy or to torch's code."""
    victim = start(run, weight_decay=0)
    victim.grad = grad_layout(victim.grad)
    group = run.opt.param_groups[1]
    group["params"][1].grad = None
    for value in ["fast", None, [0.1], torch.ones(2)]:
        group["lr"] = value
        assert_refused(run, "lr must be one number", error=TypeError)
    del group["lr"]
    assert_refused(run, "lr", error=KeyError)


@only(named("adam"))
def test_freed_tensor_setting(algorithm):
    run = Run(algorithm)
    start(run)
    run.opt.param_groups[1]["lr"] = freed(torch.tensor(0.1))
    assert_succeeds_in_a_child(lambda: assert_refused(run, "lr", "has been freed"))


def assert_not_loaded(run, source, *fragments):
    start(run)
    checkpoint = through_disk(source.opt.state_dict())
    load = run.opt.load_state_dict
    assert_refused(run, *fragments, error=ValueError, action=lambda: load(checkpoint))


@only(with_buffers())
@cases("shape", [(8, 6), (2, 6), (6, 4)])
def test_checkpoint_of_another_shape(run, shape):
    source = Run(run.algorithm, run.device)
    start(source, shape, lr=0.3)
    assert_not_loaded(run, source, NAME, f"has shape {shape}")


def share_checkpoints(a, b):
    """As in torch, those that differ at most in AMSGrad's maximum do."""
    return set(a.buffers) ^ set(b.buffers) <= {"max_exp_avg_sq"}


@cases(
    ("algorithm", "other"),
    [(a, b) for a in ONE_PER_CLASS for b in ONE_PER_CLASS if not share_checkpoints(a, b)],
)
def test_checkpoint_of_another_optimizer(run, other):
    source = Run(other, run.device)
    start(source)
    assert_not_loaded(run, source, "lacks", run.algorithm.class_name, "another optimizer")


@only(ONE_PER_CLASS)
def test_checkpoint_with_other_groups(run):
    source = Run(run.algorithm, run.device)
    source.warm_up()
    assert_not_loaded(run, source, "different number of parameter groups")
