"""The options combine freely."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from _fused_optim import least_coded_size
from tests.algorithms import ALGORITHMS
from tests.harness import NARROW, WIDE, Run, bits, cases, through_disk
from tests.kernels.test_properties import layouts, seeded
from tests.layouts import assert_filler_intact, with_gaps
from tests.options.formats import EVERYTHING, SHAPES, STATE_DTYPES, each_class, started
from tests.options.stepwise import check_steps

shapes = st.tuples(st.integers(1, 9), st.integers(1, 9)) | st.tuples(
    st.integers(2, 3), st.integers(least_coded_size // 2 - 2, least_coded_size // 2 + 70)
)
tensors = st.lists(
    st.tuples(shapes, st.sampled_from(WIDE + NARROW), layouts), min_size=1, max_size=3
)
all_options = st.fixed_dictionaries(
    {
        "skip_nonfinite": st.booleans(),
        "master_weights": st.booleans(),
        "state_dtype": st.sampled_from([None, *STATE_DTYPES]),
        "stochastic_rounding": st.booleans(),
        "maximize": st.booleans(),
    },
    optional={"ema_decay": st.sampled_from([0.0, 0.5, 0.999])},
)
events = st.lists(st.sampled_from(["step", "reload", "overflow"]), max_size=3)


@seeded(150)
@given(st.sampled_from(ALGORITHMS), tensors, all_options, st.booleans(), layouts, events)
def test_any_options_on_any_tensors(device, algorithm, tensors, options, clips, layout, events):
    run = Run(algorithm, device)
    params = [nn.Parameter(lay_out(run.values(shape, dtype))) for shape, dtype, lay_out in tensors]
    options = dict(options)
    options["stochastic_rounding"] |= options["state_dtype"] is torch.int8
    options["master_weights"] &= all(p.dtype != torch.float16 for p in params)
    if clips:  # mildly, so that no gradient cancels against the weight decay
        options["max_grad_norm"] = 0.7 * sum(p.numel() for p in params) ** 0.5
    run.start(params, **options)
    for event in [*events, "step"]:
        before = run.stored_bits()
        if event == "step":
            check_steps(run, 1, layout)
            continue
        if event == "reload":
            run.resume(params, through_disk(run.opt.state_dict()), **options)
        elif options["skip_nonfinite"]:
            run.step(layout=lambda grad: layout(grad / 0))
        assert run.stored_bits() == before
    for param in params:
        assert_filler_intact(param.detach())


@each_class
def test_each_group_has_its_own_options(algorithm, device):
    choices = [{"ema_decay": 0.9}, {"master_weights": True}, {"state_dtype": torch.int8}]
    mixed = Run(algorithm, device)
    shapes = SHAPES[:1] * len(choices)
    groups = zip(mixed.new_params(shapes, torch.bfloat16), choices, strict=True)
    mixed.warm_up([{"params": [param], **options} for param, options in groups])
    for index, options in enumerate(choices):
        uniform = started(algorithm, device, torch.bfloat16, shapes, **options)
        uniform.step(3)
        assert mixed.stored_bits()[index] == uniform.stored_bits()[index]


@each_class
def test_group_added_later_gets_the_constructors_options(algorithm, device):
    run = started(algorithm, device, torch.bfloat16, **EVERYTHING)
    run.step()
    run.opt.add_param_group({"params": run.new_params([(70,)], torch.bfloat16)})
    check_steps(run, 2)


@cases("layout", [torch.clone, with_gaps])
@cases("dtype", [torch.float32, torch.bfloat16])
@each_class
def test_everything_under_a_loss_scale(algorithm, device, dtype, layout):
    """Through the attributes that a GradScaler sets, as it cannot check bfloat16 on a GPU."""
    options = EVERYTHING | {"fused": True}
    plain, scaled = runs = [started(algorithm, device, dtype, **options) for _ in range(2)]
    scaled.opt.grad_scale = torch.tensor(1024.0, device=device)
    scaled.opt.found_inf = torch.tensor(0.0, device=device)
    plain.step(layout=layout)
    scaled.step(layout=lambda grad: layout(grad * 1024))
    assert scaled.opt.grad_norm == plain.opt.grad_norm
    # The scale changes the rounding noise, which reaches neither of these on a first step.
    for got, want in zip(scaled.params, plain.params, strict=True):
        assert (bits(got), bits(got.grad)) == (bits(want), bits(want.grad))
    before = scaled.stored_bits()
    scaled.opt.found_inf.fill_(1)
    scaled.step(layout=layout)
    assert scaled.stored_bits() == before
    assert [run.opt.skipped_steps for run in runs] == [0, 1]
