"""Lamb, and through it the sums that a rule can ask for. timm's class is the oracle."""

import copy
import inspect
from math import inf

import numpy as np
import pytest
import torch
from torch import nn

import _fused_optim
import fused_optim
from tests.algorithms import BY_NAME, WITH_SUMS
from tests.explained import explained
from tests.harness import (
    NARROW,
    WIDE,
    Run,
    UnevenRun,
    assert_close,
    cases,
    only,
    pickled,
    threads,
    through_disk,
)
from tests.layouts import off_alignment, reverse_strides, with_gaps
from tests.optimizers.test_bad_input import assert_refused
from tests.optimizers.test_cuda import no_sync_and_no_copy
from tests.optimizers.test_unusual_tensors import Wrapper
from tests.options import stepwise
from tests.options.formats import EVERYTHING, FORMATS, assert_same_future, started
from tests.options.test_backward import assert_same_training, both_loops

LAMB = BY_NAME["lamb"]
SPAN = 8192
SHAPES = [(1,), (63,), (0,), (64,), (SPAN - 1,), (3, SPAN + 5), (2, 3, 4, 5)]
SETTINGS = [
    {},
    {"max_grad_norm": None, "weight_decay": 0},
    {"weight_decay": 0, "always_adapt": True},
    {"weight_decay": 2, "trust_clip": True, "bias_correction": False},
    {"caution": True, "weight_decay": 0.5, "grad_averaging": False},
    {"decoupled_decay": True, "weight_decay": 0.5, "caution": True},
    {"decoupled_decay": True, "weight_decay": 0.5, "corrected_weight_decay": True},
]


@pytest.fixture(scope="module")
def oracle():
    return pytest.importorskip("timm.optim").Lamb


def uneven_run(kind, device, dtype, **settings):
    run = UnevenRun(LAMB, device)
    params = run.new_params(dtype=dtype)
    params[0].data.zero_()  # its ratio of norms is 1
    run.opt = kind(
        [{"params": params[:4]}, {"params": params[4:]}], lr=0.05, foreach=False, **settings
    )
    return run


def train(run, steps):
    for _ in range(steps):
        run.step()
        run.opt.param_groups[0]["lr"] *= 0.9


def assert_follows(ours, theirs):
    got, want = ours.opt.state_dict(), theirs.opt.state_dict()
    torch.testing.assert_close(
        got["param_groups"][0]["step"].cpu(), want["param_groups"][0]["step"]
    )
    assert [set(group) for group in got["param_groups"]] == [set(g) for g in want["param_groups"]]
    assert got["state"].keys() == want["state"].keys()
    for index, (p, q) in enumerate(zip(ours.params, theirs.params, strict=True)):
        assert_close(p, q, f"parameter {index}")
        for key, value in want["state"].get(index, {}).items():
            assert_close(got["state"][index][key], value, f"{key} {index}")


@pytest.mark.slow
class TestAgainstTimm:
    def test_signature(self, oracle):
        ours, theirs = (
            inspect.signature(kind).parameters.values() for kind in (fused_optim.Lamb, oracle)
        )
        assert [(p.name, p.default) for p in ours][: len(theirs)] == [
            (p.name, p.default) for p in theirs
        ]

    @cases("dtype", WIDE)
    @cases("settings", SETTINGS)
    def test_training(self, oracle, device, dtype, settings):
        ours, theirs = (
            uneven_run(kind, device, dtype, **settings) for kind in (fused_optim.Lamb, oracle)
        )
        for run in (ours, theirs):
            train(run, 6)
        assert_follows(ours, theirs)

    @cases("to_timm", [False, True])
    def test_checkpoints_go_both_ways(self, oracle, device, to_timm):
        ours, theirs = runs = [
            uneven_run(kind, device, torch.float32) for kind in (fused_optim.Lamb, oracle)
        ]
        source, target = runs if to_timm else runs[::-1]
        train(source, 3)
        for p, q in zip(target.params, source.params, strict=True):
            p.data.copy_(q)
        target.opt.load_state_dict(through_disk(source.opt.state_dict()))
        target.steps = source.steps
        target.rng.set_state(source.rng.get_state())
        for run in runs:
            train(run, 3)
        assert_follows(ours, theirs)

    @cases("settings", SETTINGS[:-1])
    def test_reference(self, oracle, settings):
        run = Run(LAMB)
        run.opt = oracle(run.new_params([(50,)], torch.float64), foreach=False, **settings)
        weights, state = run.params[0].detach().numpy().copy(), {}
        for _ in range(5):
            run.step()
            weights = LAMB.reference(weights, run.params[0].grad.numpy(), state, **settings)
        np.testing.assert_allclose(weights, run.params[0].detach(), rtol=1e-11)


@pytest.mark.every_case
@cases(("dtype", "options"), [(dtype, {}) for dtype in WIDE + NARROW] + FORMATS)
@only(WITH_SUMS)
def test_every_format_agrees_with_the_reference(algorithm, device, dtype, options):
    stepwise.check_steps(started(algorithm, device, dtype, SHAPES, **options), 2)


@cases("layout", [off_alignment, reverse_strides, with_gaps])
def test_unusual_layouts(device, layout):
    run = Run(LAMB, device)
    run.start([nn.Parameter(layout(run.values(shape))) for shape in SHAPES])
    stepwise.check_steps(run, 2, off_alignment)


def test_padding_stays_out_of_the_sums(device):
    """Without an epsilon, a padded element's step is 0 / 0."""
    stepwise.check_steps(started(LAMB, device, shapes=SHAPES, eps=0), 2)


def test_many_tensors_and_groups(device):
    together, apart = (Run(LAMB, device) for _ in range(2))
    together.start(together.new_params([(5,)] * 200 + SHAPES))
    apart.start([{"params": [param]} for param in apart.new_params([(5,)] * 200 + SHAPES)])
    assert_same_future(together, apart)


@cases("dtype", [torch.float32, torch.bfloat16])
def test_bits_depend_neither_on_threads_nor_on_the_instruction_set(instruction_set, dtype):
    def bits_on(count):
        run = started(LAMB, "cpu", dtype, [(300_001,), *SHAPES, (70_000,)])
        with threads(count):
            run.step(2)
        return run.stored_bits()

    got = [bits_on(count) for count in (2, 3)]
    _fused_optim.use_instruction_set(_fused_optim.instruction_sets()[-1])
    assert got == [bits_on(1)] * 2


def test_parameter_that_is_listed_twice_takes_two_steps(device):
    param, twin = (nn.Parameter(torch.arange(5.0, device=device)) for _ in range(2))
    param.grad = twin.grad = torch.ones_like(param)
    with pytest.warns(UserWarning, match="duplicate"):
        LAMB.build([param, param]).step()
    opt = LAMB.build([twin])
    for _ in range(2):
        opt.param_groups[0]["step"] = 0
        opt.step()
    assert torch.equal(param, twin)


@cases("duplicate", [pickled, copy.deepcopy, "checkpoint"])
def test_resumes_exactly_and_a_skipped_step_does_not_count(device, duplicate):
    run, other = (started(LAMB, device, torch.bfloat16, **EVERYTHING) for _ in range(2))
    run.step(2)
    before = run.stored_bits()
    run.step(layout=lambda grad: grad * inf)
    assert (run.stored_bits(), run.opt.param_groups[0]["step"]) == (before, 2)
    if duplicate == "checkpoint":
        other.resume(copy.deepcopy(run.params), through_disk(run.opt.state_dict()), **EVERYTHING)
    else:
        other.opt = duplicate(run.opt)
    assert_same_future(run, other)


@cases("bucket_bytes", [1, 1 << 24])
def test_step_in_backward(device, bucket_bytes):
    ordinary, early, _ = both_loops(LAMB, device, bucket_bytes)
    assert_same_training(ordinary, early)
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        fused_optim.step_in_backward(fused_optim.Lamb(early.params))


def test_gradient_that_is_set_after_the_backward_pass_belongs_to_its_step(device):
    ordinary, early, _ = both_loops(LAMB, device, weight_decay=0)
    for run in (ordinary, early) * 2:
        run.loss(layers=(0, 1)).backward()
        run.params[-1].grad = torch.ones_like(run.params[-1])
        run.opt.step()
        run.opt.zero_grad()
    assert early.stored_bits() == ordinary.stored_bits()


@cases("dtype", NARROW)
def test_16_bit_weights_learn_as_float32_does(device, dtype):
    def progress(dtype):
        param = torch.ones(4096, dtype=dtype, device=device)
        param.grad = torch.ones_like(param)
        opt = fused_optim.Lamb([param], lr=1e-4)
        for _ in range(200):
            opt.step()
        return 1 - param.float().mean().item()

    assert progress(dtype) == pytest.approx(progress(torch.float32), rel=0.03)


def test_subclass_is_staged_since_torch_has_no_code_for_it(device):
    plain = started(LAMB, device, shapes=[(7,)])
    param = Wrapper(plain.params[0].detach().clone())
    opt = LAMB.build([param])
    for _ in range(2):
        plain.step()
        param.grad = Wrapper(plain.params[0].grad)
        opt.step()
    assert_close(param.inner, plain.params[0])
    assert explained(opt)[0]["Path"].startswith("staged copy, CPU kernel")


def test_what_no_kernel_can_take_is_refused(device):
    run = started(LAMB, device)
    run.set_grads(lambda grad: grad.to_sparse())
    assert_refused(run, "Lamb does not support sparse gradients")
    run.set_grads()
    run.opt.param_groups[0]["differentiable"] = True
    assert_refused(run, "torch has no Lamb")


@cases(
    "settings",
    [{"lr": -1}, {"eps": -1}, {"weight_decay": -1}, {"betas": (1, 0.9)}, {"max_grad_norm": 0}],
)
def test_invalid_setting(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fused_optim.Lamb([torch.ones(2)], **settings)


@pytest.mark.cuda
def test_takes_no_sync_and_can_be_captured():
    eager, graphed = runs = [started(LAMB, "cuda", torch.bfloat16, **EVERYTHING) for _ in range(2)]
    for run in runs:
        run.step(2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.opt.step()
    for _ in range(3):
        with no_sync_and_no_copy():
            eager.opt.step()
        graph.replay()
    assert graphed.stored_bits() == eager.stored_bits()
