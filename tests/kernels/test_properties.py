"""Seeded random combinations of shapes, layouts, dtypes and settings."""

from dataclasses import dataclass

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.algorithms import ALGORITHMS
from tests.exact import check_step
from tests.harness import NARROW, WIDE, Run, buffer_keys, through_disk
from tests.layouts import FILLER, assert_filler_intact

MAX_DIMS = 4


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        # The `device` fixture holds no state, and a busy machine is no fault of a test.
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


@dataclass(frozen=True)
class Layout:
    order: tuple = tuple(range(MAX_DIMS))  # of the dimensions in memory, innermost last
    gaps: tuple = (0,) * MAX_DIMS  # unused slots after each element, row, ...
    offset: int = 0

    def __call__(self, tensor):
        strides, extent = [0] * tensor.dim(), 1
        for dim in reversed([dim for dim in self.order if dim < tensor.dim()]):
            strides[dim] = extent + self.gaps[dim]
            extent = strides[dim] * max(tensor.shape[dim], 1)
        buffer = tensor.new_full((self.offset + extent + 1,), FILLER)
        return buffer.as_strided(tensor.shape, strides, self.offset).copy_(tensor)


layouts = st.builds(
    Layout,
    order=st.permutations(range(MAX_DIMS)).map(tuple),
    gaps=st.just((0,) * MAX_DIMS) | st.tuples(*[st.integers(0, 2)] * MAX_DIMS),
    offset=st.integers(0, 9),
)
shapes = st.one_of(
    st.lists(st.integers(1, 6), max_size=MAX_DIMS),
    st.lists(st.integers(0, 40), min_size=1, max_size=2),
    st.lists(st.integers(0, 2500), min_size=1, max_size=1),
).map(tuple)
shape_lists = st.lists(shapes, min_size=1, max_size=3)
dtypes = st.sampled_from(WIDE + NARROW)

# Gradients and weights are about 1. These ranges keep the terms of an update from cancelling.
DECAY = st.floats(0, 0.999)
SETTINGS = {
    "lr": st.floats(1e-4, 0.05),
    "weight_decay": st.just(0) | st.floats(1e-3, 0.1),
    "maximize": st.booleans(),
    "eps": st.floats(1e-10, 1),
    "betas": st.tuples(st.floats(0, 0.99), DECAY),
    "decoupled_weight_decay": st.booleans(),
    "alpha": st.floats(0.7, 0.99),
    "rho": st.floats(0, 0.99),
    "lr_decay": st.floats(0, 1),
    "initial_accumulator_value": st.floats(0, 2),
}


@st.composite
def configurations(draw):
    algorithm = draw(st.sampled_from(ALGORITHMS))
    choices = {key: values for key, values in SETTINGS.items() if algorithm.takes(key)}
    # Only where the row has them, since they decide which buffers are kept.
    choices |= {
        k: st.floats(0.01, 0.95) for k in ("momentum", "dampening") if k in algorithm.settings
    }
    return algorithm, draw(st.fixed_dictionaries(choices))


def draw_layout(data, tensor, shared, label):
    """Often the parameter's own order, which is what lets a kernel run in place."""
    same_order = st.integers(0, 9).map(lambda offset: Layout(shared.order, offset=offset))
    return data.draw(same_order | layouts, label=label)(tensor)


def draw_broadcast(data, grad):
    dims = data.draw(
        st.just([]) | st.lists(st.integers(0, MAX_DIMS), max_size=2), label="broadcast"
    )
    index = tuple(slice(0, 1) if dim in dims else slice(None) for dim in range(grad.dim()))
    return grad[index].expand_as(grad)


@seeded(200)
@given(configurations(), shape_lists, dtypes, st.none() | dtypes, st.booleans(), st.data())
def test_any_step_agrees_with_the_reference_and_stays_in_bounds(
    device, configuration, shapes, dtype, grad_dtype, stochastic, data
):
    algorithm, options = configuration
    run = Run(algorithm, device)
    param_layouts = [data.draw(layouts, label="parameter") for _ in shapes]
    params = [
        nn.Parameter(layout(run.values(shape, dtype)))
        for shape, layout in zip(shapes, param_layouts, strict=True)
    ]
    run.start(params, **options, stochastic_rounding=stochastic)
    for _ in range(2):
        views = list(params)
        for p, layout in zip(params, param_layouts, strict=True):
            p.grad_dtype = grad_dtype or dtype
            views.append(draw_layout(data, run.values(p.shape, p.grad_dtype), layout, "gradient"))
            p.grad = draw_broadcast(data, views[-1])
            state = run.opt.state.get(p, {})
            for key in buffer_keys(state):
                state[key] = draw_layout(data, state[key], layout, key)
                views.append(state[key])
        check_step(run)
        for view in views:
            assert_filler_intact(view.detach())


@seeded(75)
@given(configurations(), shapes, dtypes, layouts, layouts)
def test_layout_changes_no_bit_when_rounding_to_nearest(
    device, configuration, shape, dtype, param_layout, grad_layout
):
    algorithm, options = configuration
    plain, odd = Run(algorithm, device), Run(algorithm, device)
    for run, for_param, for_grad in [(plain, Layout(), Layout()), (odd, param_layout, grad_layout)]:
        param = nn.Parameter(for_param(run.values(shape, dtype)))
        run.start([param], **options, stochastic_rounding=False)
        run.step(3, layout=for_grad)
    assert odd.stored_bits() == plain.stored_bits()


@seeded(75)
@given(configurations(), st.lists(shapes, min_size=2, max_size=6), dtypes, st.data())
def test_grouping_and_resuming_change_no_bit(device, configuration, shapes, dtype, data):
    algorithm, options = configuration
    cut = data.draw(st.integers(0, len(shapes)), label="size of the first group")
    skips = data.draw(st.lists(st.sets(st.integers(0, len(shapes) - 1)), max_size=4), label="idle")
    whole, split = Run(algorithm, device), Run(algorithm, device)
    whole.start(whole.new_params(shapes, dtype), **options)
    params = split.new_params(shapes, dtype)
    split.start([{"params": params[:cut]}, {"params": params[cut:]}], **options)
    for skip in [*skips, ()]:
        groups = [{"params": group["params"]} for group in split.opt.param_groups]
        split.resume(groups, through_disk(split.opt.state_dict()))
        for run in (whole, split):
            run.step(skip=skip)
    assert split.stored_bits() == whole.stored_bits()
