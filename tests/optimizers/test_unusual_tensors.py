"""Tensors whose memory does not simply hold their values, and subclasses."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fused_optim
from tests.algorithms import ONE_PER_CLASS, named, with_buffers
from tests.exact import check_steps
from tests.harness import SHAPES, assert_close, buffer_keys, cases, only


def lazily_negated(tensor):
    return torch._neg_view(-tensor)


def lazily_conjugated(tensor):
    return tensor.conj().resolve_conj().conj()


def imaginary_part_of_a_conjugate(tensor):
    """How torch's public operations come to make a lazy negation."""
    return torch.complex(tensor, -tensor).conj().imag


LAZY_VIEWS = [
    (lazily_negated, torch.float32),
    (imaginary_part_of_a_conjugate, torch.float32),
    (lazily_conjugated, torch.complex64),
]


@only(with_buffers(ONE_PER_CLASS), "pair")
@cases(
    ("lazy", "dtype", "what"),
    [
        (lazy, dtype, what)
        for lazy, dtype in LAZY_VIEWS
        for what in ("parameter", "gradient", "state")
    ],
)
def test_lazy_view_counts_by_its_values(pair, lazy, dtype, what):
    for run in pair:
        # Torch's optimizers refuse a lazy conjugate, so they get the same values in plain form.
        view = torch.clone if run.is_torch else lazy
        run.warm_up(run.new_params([*SHAPES, (1,)], dtype))
        params = run.opt.param_groups[0]["params"]
        for index, p in enumerate(params):
            state = run.opt.state[p]
            if what == "parameter":
                params[index] = nn.Parameter(view(p.detach()))
                run.opt.state[params[index]] = run.opt.state.pop(p)
            elif what == "state":
                state.update({key: view(state[key]) for key in buffer_keys(state)})
        run.step(2, layout=view if what == "gradient" else None)
    pair.check()


@only(ONE_PER_CLASS, "pair")
def test_zero_tensor_without_memory_is_a_gradient_of_zeros(pair):
    def without_memory(grad):
        return torch._efficientzerotensor(grad.shape, dtype=grad.dtype, device=grad.device)

    for run in pair:
        run.warm_up()
        run.step(2, layout=torch.zeros_like if run.is_torch else without_memory)
    pair.check()


class TaggedParameter(nn.Parameter):
    """Changes no operation, as the parameters of tensor-parallel libraries do not."""


class TaggedTensor(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Has no memory of its own, as a quantised weight has none."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    def __repr__(self):
        return f"Wrapper({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def wrapped_param(run, dtype=torch.float32):
    param = Wrapper(run.values((5,), dtype))
    param.grad = Wrapper(run.values((5,), dtype))
    return param


@only(ONE_PER_CLASS)
@cases("subclass", [TaggedParameter, TaggedTensor])
def test_subclass_that_changes_nothing_gets_the_kernel(run, subclass):
    """Torch's code would keep float16 state."""
    params = [run.values(shape, torch.float16).as_subclass(subclass) for shape in SHAPES]
    run.start([p.requires_grad_() for p in params])
    check_steps(run, 3)


@only(ONE_PER_CLASS, "pair")
def test_wrapper_subclass_is_updated_through_its_own_operations(pair):
    results = []
    for run in pair:
        params = [*run.new_params([(7,)]), wrapped_param(run)]
        params[0].grad = run.values((7,))
        opt = run.build(params)
        for _ in range(3):
            opt.step()
        results.append([params[0], params[1].inner])
    for want, got in zip(*results, strict=True):
        assert_close(got, want)


@only(ONE_PER_CLASS, "pair")
def test_subclass_that_intercepts_functions_sees_its_update(pair):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    for run in pair:
        seen.clear()
        run.warm_up([*run.new_params(), run.values((5,)).as_subclass(Watched).requires_grad_()])
        assert {"add_", "addcdiv_"} & set(seen)
    pair.check()


@only(named("adam_uncorrected"))
def test_option_that_torch_lacks_is_refused_for_a_wrapper_subclass(run):
    param = wrapped_param(run)
    before = param.inner.clone()
    with pytest.raises(RuntimeError, match=r"parameter 0 of group 0.*Wrapper.*bias_correction"):
        run.build([param]).step()
    assert torch.equal(param.inner, before)


@only(named("adam"))
@pytest.mark.filterwarnings("error:.*rounds to nearest")
def test_losing_stochastic_rounding_to_a_wrapper_subclass_warns(run):
    run.build([wrapped_param(run, torch.bfloat16)], stochastic_rounding=False).step()
    with pytest.warns(UserWarning, match="Wrapper.*rounds to nearest"):
        run.build([wrapped_param(run, torch.bfloat16)]).step()


@only(ONE_PER_CLASS)
def test_meta_parameter_gets_meta_state(algorithm):
    param = nn.Parameter(torch.empty(3, 4, device="meta"))
    param.grad = torch.empty_like(param)
    opt = algorithm.build([param])
    opt.step()
    assert all(opt.state[param][key].is_meta for key in algorithm.buffers)


@only(ONE_PER_CLASS, "pair")
def test_parameter_on_another_device_leaves_the_rest_of_its_group_unaffected(pair):
    states = []
    for run in pair:
        elsewhere = nn.Parameter(torch.empty(3, device="meta"))
        params = [elsewhere, *run.new_params([(7,)])]
        elsewhere.grad, params[1].grad = torch.empty_like(elsewhere), run.values((7,))
        opt = run.build(params)
        for _ in range(3):
            opt.step()
        states.append([params[1], *(opt.state[params[1]][key] for key in pair.algorithm.buffers)])
        assert opt.state[elsewhere].keys() == set(pair.algorithm.state_keys)
    for want, got in zip(*states, strict=True):
        assert_close(got, want)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@cases("foreach", [None, True])
def test_torchs_code_leaves_a_sparse_gradient_alone(device, foreach):
    param = torch.ones(4, 2, device=device)
    param.grad = torch.eye(4, 2, device=device).to_sparse(1)
    fused_optim.SGD([param], lr=0.5, momentum=0.5, nesterov=True, foreach=foreach).step()
    assert torch.equal(param.grad.to_dense().cpu(), torch.eye(4, 2))
    assert torch.equal(param.cpu(), 1 - 0.75 * torch.eye(4, 2))


def test_differentiable_sgd_with_weight_decay(device):
    start = torch.ones(3, device=device, requires_grad=True)
    param = start.clone()
    param.grad = torch.ones_like(param)
    fused_optim.SGD([param], lr=0.5, weight_decay=0.5, differentiable=True).step()
    assert torch.autograd.grad(param.sum(), start)[0].tolist() == [0.75] * 3
