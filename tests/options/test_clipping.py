"""`max_grad_norm` and `grad_norm`."""

import pytest
import torch
from torch import nn

import _fused_optim
from tests.algorithms import BY_NAME, ONE_PER_CLASS, named
from tests.harness import NARROW, WIDE, assert_close, bits, cases, only, threads
from tests.kernels.test_kernels import around
from tests.layouts import broadcast, off_alignment, reverse_strides, with_gaps
from tests.optimizers.test_grad_scaler import scaled_steps, unscale, with_and_without_fused
from tests.options.formats import each_class, started
from tests.options.stepwise import check_steps, exact_norm

SGD = BY_NAME["sgd"]


def assert_clips_as_torch(pair, limit, dtype=torch.float32, layout=None, **settings):
    for run in pair:
        options = {} if run.is_torch else {"max_grad_norm": limit}
        run.start(run.new_params(dtype=dtype), **settings, **options)
    for _ in range(4):
        for run in pair:
            run.set_grads(layout)
        for p in pair.torch.params:
            if p.grad is not None:  # clip_grad_norm_ takes no sparse, lazy or broadcast gradient
                p.grad = p.grad.to_dense().resolve_conj().contiguous()
        norm = nn.utils.clip_grad_norm_(pair.torch.params, limit)
        grads = [p.grad for p in pair.ours.params if p.grad is not None]
        before = [(bits(grad), grad._version) for grad in grads]
        for run in pair:
            run.apply()
        assert_close(pair.ours.opt.grad_norm, norm)
        assert [(bits(grad), grad._version) for grad in grads] == before
    pair.check()


@cases("dtype", WIDE)
@cases("limit", [7.0, 1000])
def test_equals_clip_grad_norm_then_step(uneven_pair, limit, dtype):
    assert_clips_as_torch(uneven_pair, limit, dtype)


@only(ONE_PER_CLASS, "pair")
class TestUnusualGradients:
    @cases("layout", [reverse_strides, with_gaps, off_alignment, broadcast])
    def test_other_layout(self, pair, layout):
        assert_clips_as_torch(pair, 7.0, layout=layout)

    @cases("dtype", [torch.complex64, torch.complex128])
    def test_complex(self, pair, dtype):
        assert_clips_as_torch(pair, 10.0, dtype)

    def test_lazily_conjugated(self, pair):
        assert_clips_as_torch(pair, 10.0, torch.complex64, torch.conj)

    def test_maximized(self, pair):
        assert_clips_as_torch(pair, 7.0, maximize=True)


def sparse_with_a_repeated_row(grad):
    rows = torch.tensor([[0, 1, 0]], device=grad.device)
    values = torch.stack([grad[0], grad[1], grad[0]])
    return torch.sparse_coo_tensor(rows, values, grad.shape, check_invariants=True)


@only(named("sgd", "sgd_momentum", "adagrad"), "pair")
def test_sparse_gradient_counts_as_its_dense_form(pair):
    assert_clips_as_torch(pair, 7.0, layout=sparse_with_a_repeated_row, weight_decay=0)


@cases("dtype", NARROW)
@cases("grad_dtype", [None, torch.float32])
@each_class
def test_16_bit_parameters_get_the_unrounded_clipped_gradient(run, dtype, grad_dtype):
    run.start(run.new_params(None, dtype, grad_dtype), max_grad_norm=9.0)
    check_steps(run, 2)


@only(ONE_PER_CLASS, "pair")
def test_norm_spans_all_groups_and_each_has_its_own_limit(pair):
    limits = [5.0, 9.0, None]
    for run in pair:
        groups = zip(run.new_params(), limits, strict=True)
        run.start([{"params": [p], "max_grad_norm": limit} for p, limit in groups])
        run.set_grads()
    norm = nn.utils.get_total_norm([p.grad for p in pair.torch.params])
    for param, limit in zip(pair.torch.params[:2], limits, strict=False):
        nn.utils.clip_grads_with_norm_([param], limit, norm)
    for run in pair:
        run.apply()
    assert_close(pair.ours.opt.grad_norm, norm)
    pair.check()


@cases("dtype", WIDE + NARROW)
@cases("layout", [torch.clone, off_alignment])
def test_norm_counts_every_element_once(device, dtype, layout):
    shapes = [(0,), (), *around(64, 1024, 2048, 4096, 8192, _fused_optim.thread_grain), (0,)]
    run = started(SGD, device, dtype, shapes, max_grad_norm=1.0)
    run.step(layout=layout)
    assert run.opt.grad_norm.item() == pytest.approx(exact_norm(run.params), rel=1e-6)


@cases("layout", [torch.clone, with_gaps])
@cases(("dtype", "size"), [(torch.float16, 6e4), (torch.bfloat16, 1e30), (torch.float32, 1e30)])
def test_huge_gradients_do_not_overflow_the_norm(device, dtype, size, layout):
    param = torch.zeros(4096, dtype=dtype, device=device)
    param.grad = layout(torch.full_like(param, size))
    opt = SGD.build([param], lr=1.0, max_grad_norm=8, stochastic_rounding=False)
    opt.step()
    assert opt.grad_norm.item() == pytest.approx(64 * param.grad[0].item(), rel=1e-6)
    assert_close(param, torch.full_like(param, -1 / 8))


@cases("dtype", WIDE + NARROW)
def test_norm_has_the_same_bits_on_any_threads_and_instruction_set(dtype, instruction_set):
    def norm_on(count):
        # A float64 parameter comes first, so that no bit of the norm is rounded away.
        run = started(SGD, "cpu", torch.float64, [(3,)], max_grad_norm=1.0)
        shapes = [(5 * _fused_optim.thread_grain + 3,), (77,)]
        run.opt.add_param_group({"params": run.new_params(shapes, dtype)})
        with threads(count):
            run.step()
        return bits(run.opt.grad_norm)

    norms = {norm_on(count) for count in (1, 2, 3)}
    _fused_optim.use_instruction_set(_fused_optim.instruction_sets()[0])
    assert norms == {norm_on(1)}


def test_grad_norm_is_a_tensor_that_later_steps_leave_alone(device):
    run = started(SGD, device, torch.float64, max_grad_norm=1.0)
    assert run.opt.grad_norm is None
    run.step()
    first, expected = run.opt.grad_norm, exact_norm(run.params)
    run.step()
    assert (first.shape, first.device) == ((), run.params[0].device)
    assert first.item() == pytest.approx(expected, rel=1e-12)
    assert run.opt.grad_norm != first


@each_class
def test_zero_and_missing_gradients_have_norm_zero(run):
    run.start(max_grad_norm=1.0, weight_decay=0)
    run.apply()
    assert run.opt.grad_norm == 0
    run.step(layout=torch.zeros_like)
    assert run.opt.grad_norm == 0
    assert all(map(torch.equal, run.history[0], run.history[-1]))


@with_and_without_fused
@cases("before_step", [None, unscale])
@only(ONE_PER_CLASS, "pair")
def test_clips_the_unscaled_gradients_of_a_grad_scaler(pair, before_step, flags):
    norms = []

    def unscale_and_clip(scaler, run):
        unscale(scaler, run)
        norms.append(nn.utils.clip_grad_norm_(run.params, 7.0))

    pair.torch.start()
    scaled_steps(pair.torch, 5, (0, 2), unscale_and_clip)
    pair.ours.start(max_grad_norm=7.0, **flags)
    scaled_steps(pair.ours, 5, (0, 2), before_step)
    pair.check()
    assert_close(pair.ours.opt.grad_norm, norms[-1])
    assert exact_norm(pair.ours.params) == pytest.approx(norms[-1].item(), rel=1e-5)
