"""`step_in_backward`."""

import contextlib
import copy
import gc
import warnings
import weakref
from math import inf

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_optim import SGD, lr_scheduler, step_in_backward
from tests.algorithms import BY_NAME
from tests.harness import Run, cases, pickled, through_disk
from tests.options.formats import each_class, weight_bits

ADAM = BY_NAME["adam"]
WIDTH = 64
each_bucket = cases("bucket_bytes", [1, 1 << 24])


class Training(Run):
    """Four layers in two groups."""

    def __init__(self, algorithm, device, dtype=torch.float32, **options):
        super().__init__(algorithm, device)
        params = self.new_params([(WIDTH, WIDTH), (WIDTH,)] * 4, dtype)
        self.start([{"params": params[:3]}, {"params": params[3:], "lr": 0.01}], **options)

    def layer(self, x, index):
        weight, bias = self.params[2 * index : 2 * index + 2]
        return torch.tanh(nn.functional.linear(x, weight, bias) / 8)

    def loss(self, layers=(0, 1, 2, 3), call=lambda layer, *arguments: layer(*arguments)):
        x = self.values((4, WIDTH), self.params[0].dtype).requires_grad_()
        for index in layers:
            x = call(self.layer, x, index)
        return x.square().sum()

    def train(self, steps=3, **how):
        for _ in range(steps):
            self.loss(**how).backward()
            self.opt.step()
            self.opt.zero_grad()


def both_loops(algorithm, device, bucket_bytes=1, **options):
    ordinary, early = (Training(algorithm, device, **options) for _ in range(2))
    return ordinary, early, step_in_backward(early.opt, bucket_bytes=bucket_bytes)


def assert_same_training(ordinary, early, **how):
    before = weight_bits(early)
    for _ in range(3):
        ordinary.train(1, **how)
        early.loss(**how).backward()
        assert not any(
            p.grad.untyped_storage().nbytes() for p in early.params if p.grad is not None
        )
        assert early.stored_bits() == ordinary.stored_bits()
        assert {type(p) for p in early.params} == {nn.Parameter}
        early.opt.step()
    assert weight_bits(early) != before


@cases(
    ("bucket_bytes", "options"),
    [
        (1 << 24, {}),
        (1, {"dtype": torch.bfloat16}),
        (10_000, {"dtype": torch.bfloat16, "master_weights": True, "state_dtype": torch.int8}),
        (1, {"ema_decay": 0.9}),
    ],
)
@each_class
def test_equals_the_ordinary_loop(algorithm, device, bucket_bytes, options):
    ordinary, early, _ = both_loops(algorithm, device, bucket_bytes, **options)
    assert_same_training(ordinary, early)


def checkpointed(layer, *arguments):
    return checkpoint(layer, *arguments, use_reentrant=False)


def reentrant(layer, *arguments):
    return checkpoint(layer, *arguments, use_reentrant=True)


@each_bucket
@cases(
    "how",
    [
        pytest.param({"layers": (0, 1, 0, 2, 3, 0)}, id="tied"),
        pytest.param({"layers": (0, 3)}, id="unused"),
        pytest.param({"layers": (0, 1, 0, 2, 3), "call": checkpointed}, id="checkpointed"),
    ],
)
def test_tied_unused_and_recomputed_layers(device, how, bucket_bytes):
    ordinary, early, _ = both_loops(ADAM, device, bucket_bytes, dtype=torch.bfloat16)
    assert_same_training(ordinary, early, **how)


def test_parameter_that_is_unfrozen_later(device):
    ordinary, early = runs = [Training(ADAM, device) for _ in range(2)]
    for param in early.params:
        param.requires_grad_(False)
    step_in_backward(early.opt, bucket_bytes=1)
    for run in runs:
        for index, param in enumerate(run.params):
            param.requires_grad_(index < 2)
    assert_same_training(ordinary, early)


def test_the_loops_own_step_and_zero_grad_can_stay(device):
    ordinary, early, _ = both_loops(ADAM, device)
    for run in (ordinary, early):
        run.train()
    assert early.stored_bits() == ordinary.stored_bits()


def test_scheduler_works_without_a_warning(device):
    ordinary, early, _ = both_loops(ADAM, device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=r".*optimizer\.step\(\)")
        schedulers = [lr_scheduler.OneCycleLR(run.opt, 0.1, 10) for run in (ordinary, early)]
        for _ in range(3):
            assert_same_training(ordinary, early)
            for scheduler in schedulers:
                scheduler.step()


def test_resuming_after_the_hooks_are_set(device):
    options = {"dtype": torch.bfloat16, "state_dtype": torch.int8}
    ordinary, early, _ = both_loops(ADAM, device, **options)
    ordinary.train()
    ordinary.opt.param_groups[0]["lr"] = 0.2
    early.opt.load_state_dict(through_disk(ordinary.opt.state_dict()))
    for p, q in zip(early.params, ordinary.params, strict=True):
        p.detach().copy_(q)
    early.rng.set_state(ordinary.rng.get_state())
    assert_same_training(ordinary, early)


@each_bucket
def test_paused_passes_accumulate(device, bucket_bytes):
    ordinary, early, handle = both_loops(ADAM, device, bucket_bytes)
    before = weight_bits(early)
    with handle.paused():
        with handle.paused():
            early.loss().backward()
        early.loss().backward()
    assert weight_bits(early) == before
    for _ in range(2):
        ordinary.loss().backward()
    assert_same_training(ordinary, early, layers=(0, 2))  # the others have only earlier gradients


def test_exception_ends_a_pause(device):
    ordinary, early, handle = both_loops(ADAM, device)
    with contextlib.suppress(KeyError), handle.paused():
        raise KeyError
    assert_same_training(ordinary, early)


@cases("bucket_bytes", [1, 20_000])
def test_gradients_held_at_once_stay_within_a_tensor_and_a_bucket(device, bucket_bytes):
    run, held = Training(ADAM, device), []

    def measure(_):
        held.append(
            sum(p.grad.untyped_storage().nbytes() for p in run.params if p.grad is not None)
        )

    for param in run.params:
        param.register_post_accumulate_grad_hook(measure)
    step_in_backward(run.opt, bucket_bytes=bucket_bytes)
    run.loss().backward()
    assert len(held) == len(run.params)
    assert bucket_bytes <= max(held) <= run.params[0].nbytes + bucket_bytes


def fail(_):
    raise KeyError


def failing_below_the_last_layer(layer, x, index):
    if index == 3:
        x.register_hook(fail)
    return layer(x, index)


def test_training_goes_on_after_a_backward_that_raises_before_any_update(device):
    ordinary, early, _ = both_loops(ADAM, device, 1 << 24)
    for run in (ordinary, early):
        with pytest.raises(KeyError):
            run.loss(call=failing_below_the_last_layer).backward()
        run.opt.zero_grad()
    assert_same_training(ordinary, early)


def test_remove_brings_back_the_ordinary_loop(device):
    ordinary, early, handle = both_loops(ADAM, device)
    assert_same_training(ordinary, early)
    handle.remove()
    before = early.stored_bits()
    early.loss().backward()
    assert early.stored_bits() == before
    early.opt.step()
    ordinary.train(1)
    assert early.stored_bits() == ordinary.stored_bits()


def test_copy_of_the_optimizer_leaves_the_original_alone(device):
    ordinary, early, _ = both_loops(ADAM, device)
    other = Training(ADAM, device)
    other.opt = copy.deepcopy(early.opt)
    other.train()
    assert_same_training(ordinary, early)


def assert_backward_refused(run, loss, reason):
    before = run.stored_bits()
    with pytest.raises(RuntimeError, match=reason):
        loss.backward()
    assert run.stored_bits() == before, "the refusal came after a write"


@cases("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}])
def test_options_that_need_the_norm_are_refused(device, options):
    (name,) = options
    with pytest.raises(RuntimeError, match=name):
        step_in_backward(Training(ADAM, device, **options).opt)
    _, run, _ = both_loops(ADAM, device)
    run.train(1)
    run.opt.param_groups[1] |= options
    assert_backward_refused(run, run.loss(), name)


def test_torchs_optimizer_is_refused():
    with pytest.raises(TypeError, match="needs a fused_optim optimizer"):
        step_in_backward(ADAM.build_torch(Run(ADAM).new_params()))


def test_backward_inside_ema_weights_is_refused(device):
    _, run, _ = both_loops(ADAM, device, ema_decay=0.9)
    run.train(2)
    with run.opt.ema_weights():
        assert_backward_refused(run, run.loss(), "inside ema_weights")


@each_bucket
@cases("first_checkpointed", [0, 2])
def test_reentrant_checkpointing(device, bucket_bytes, first_checkpointed):
    def call(layer, x, index):
        return reentrant(layer, x, index) if index >= first_checkpointed else layer(x, index)

    ordinary, early, handle = both_loops(ADAM, device, bucket_bytes)
    assert_same_training(ordinary, early, call=call)
    ordinary.loss(call=call).backward()
    with handle.paused():
        early.loss(call=call).backward()
    assert_same_training(ordinary, early, call=call, layers=(0, 2, 3))


def test_grad_scaler_of_another_model_is_no_obstacle(device):
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(torch.ones((), device=device))
    assert_same_training(*both_loops(ADAM, device)[:2])


def test_disabled_grad_scaler_is_no_obstacle(device):
    ordinary, early, _ = both_loops(ADAM, device)
    scaler = torch.amp.GradScaler(device.type, enabled=False)
    scaler.scale(early.loss()).backward()
    scaler.step(early.opt)
    ordinary.train(1)
    assert early.stored_bits() == ordinary.stored_bits()


def clear_by_hand(run):
    for param in run.params:
        param.grad = None


@cases("end", [lambda run: run.opt.step(), lambda run: run.opt.zero_grad(), clear_by_hand])
def test_one_call_between_passes_is_enough(device, end):
    ordinary, early, _ = both_loops(ADAM, device)
    ordinary.train()
    for _ in range(3):
        early.loss().backward()
        end(early)
        assert all(p.grad is None for p in early.params)
    assert early.stored_bits() == ordinary.stored_bits()


@cases("calls_step", [False, True])
def test_zeroed_gradient_of_an_unused_layer_still_takes_a_step(device, calls_step):
    ordinary, early, _ = both_loops(ADAM, device)
    for layers in [(0, 1, 2, 3), (0, 3), (0, 1)]:
        for run in (ordinary, early):
            run.loss(layers).backward()
            if run is ordinary or calls_step:
                run.opt.step()
                run.opt.zero_grad(set_to_none=False)
            else:
                nn.ParameterList(run.params).zero_grad(set_to_none=False)
    assert early.stored_bits() == ordinary.stored_bits()


def test_closure(device):
    ordinary, early, _ = both_loops(ADAM, device)
    for run in (ordinary, early) * 3:
        run.opt.step(lambda run=run: (run.opt.zero_grad(), run.loss().backward()))
    assert early.stored_bits() == ordinary.stored_bits()


def test_kept_norms_serve_a_loop_that_only_logs_them(device):
    ordinary, early = runs = [Training(ADAM, device) for _ in range(2)]
    step_in_backward(early.opt, bucket_bytes=1, keep_norms=True)
    for _ in range(2):
        for run in runs:
            run.loss().backward()
        want, got = (nn.utils.clip_grad_norm_(run.params, inf).item() for run in runs)
        assert got == pytest.approx(want, rel=1e-6)
        for run in runs:
            run.opt.step()
            run.opt.zero_grad()
    assert early.stored_bits() == ordinary.stored_bits()
    early.loss().backward()
    with pytest.raises(RuntimeError, match="step_in_backward"):
        nn.utils.clip_grad_norm_(early.params, want / 100)


def test_second_optimizer_takes_over(device):
    ordinary, early, _ = both_loops(ADAM, device)
    assert_same_training(ordinary, early)
    first = early.opt
    for run in (ordinary, early):
        run.start(run.params, lr=1e-4)
    handle = step_in_backward(early.opt)
    assert_same_training(ordinary, early)
    with pytest.raises(RuntimeError, match="another optimizer has taken over"):
        first.step()
    handle.remove()
    first.step()


def test_optimizer_lives_exactly_as_long_as_its_model():
    model = nn.Linear(3, 1, bias=False)
    before = model.weight.tolist()
    opt = SGD(model.parameters(), lr=0.5)
    step_in_backward(opt)
    alive = weakref.ref(opt)
    del opt
    gc.collect()
    model.weight.sum().backward()
    assert model.weight.tolist()[0] == pytest.approx([w - 0.5 for w in before[0]])
    del model
    gc.collect()
    assert alive() is None


@cases("duplicate", [copy.deepcopy, pickled])
def test_module_that_holds_its_handle_can_be_copied(duplicate):
    model = nn.Linear(3, 1)
    model.opt = SGD(model.parameters(), lr=0.5)
    model.handle = step_in_backward(model.opt)
    model.weight.sum().backward()
    other = duplicate(model)
    with other.handle.paused():
        other.weight.sum().backward()
    other.handle.remove()
    assert torch.equal(other.weight, model.weight)
    other.opt.step()
    assert torch.equal(other.weight, model.weight - 0.5)
    assert torch.equal(through_disk([model.weight])[0], model.weight)
