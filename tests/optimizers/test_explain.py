"""fused_optim.explain, and that what it says is what step() then does."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import fused_optim
from fused_optim._slow_path import fallback
from fused_optim._slow_path.staging import Staged
from tests.algorithms import ONE_PER_CLASS, named
from tests.distributed.test_one_process import mesh  # noqa: F401
from tests.explained import explained
from tests.harness import NARROW, WIDE, cases, only
from tests.layouts import broadcast, channels_last, off_alignment, reverse_strides, with_gaps
from tests.optimizers.test_unusual_tensors import TaggedTensor, Wrapper, lazily_negated

KERNEL, STAGED, TORCH, REFUSED = "kernel", "staged copy", "torch's code", "refused"
SHAPE = (2, 3, 4, 5)


def path_told(row):
    return (
        KERNEL
        if re.fullmatch(r"(CPU|CUDA) kernel \(.+\)", row["Path"])
        else row["Path"].split(",")[0]
    )


def path_taken(opt):
    with (
        mock.patch.object(Staged, "copy_in", autospec=True, side_effect=Staged.copy_in) as staged,
        mock.patch.object(fallback, "step", wraps=fallback.step) as by_torch,
    ):
        try:
            opt.step()
        except RuntimeError as error:
            if not str(error).startswith("Cannot update"):
                raise
            return REFUSED
    return TORCH if by_torch.called else STAGED if staged.called else KERNEL


def check_explanation(opt, path, why):
    for _ in ("without state", "with state"):
        (row,) = explained(opt)
        assert path_told(row) == path_taken(opt) == path
        assert re.search(why, row["Why"])


def param_with_grad(
    run, layout=torch.clone, grad_layout=None, dtype=torch.float32, grad_dtype=None
):
    param = layout(run.values(SHAPE, dtype)).requires_grad_()
    if grad_dtype:
        param.grad_dtype = grad_dtype
    param.grad = (grad_layout or layout)(run.values(SHAPE, grad_dtype or dtype))
    return param


def tagged(tensor):
    return tensor.as_subclass(TaggedTensor)


def on_meta(tensor):
    return tensor.to("meta")


SPARSE = {"grad_layout": torch.Tensor.to_sparse}
TENSORS = {
    **{str(dtype): ({"dtype": dtype}, KERNEL, "^dense$") for dtype in WIDE + NARROW},
    "complex": ({"dtype": torch.complex64}, KERNEL, "^dense$"),
    "channels_last": ({"layout": channels_last}, KERNEL, "^dense$"),
    "unaligned": ({"layout": off_alignment}, KERNEL, "^dense$"),
    "harmless_subclass": ({"layout": tagged}, KERNEL, "^dense$"),
    "wider_grad": ({"dtype": torch.bfloat16, "grad_dtype": torch.float32}, KERNEL, "^dense$"),
    "narrower_grad": ({"grad_dtype": torch.bfloat16}, STAGED, "gradient is torch.bfloat16"),
    "double_grad": ({"grad_dtype": torch.float64}, STAGED, "gradient is torch.float64"),
    "gaps": ({"layout": with_gaps}, STAGED, "parameter is not dense"),
    "transposed_grad": ({"grad_layout": reverse_strides}, STAGED, "gradient has another layout"),
    "broadcast_grad": ({"grad_layout": broadcast}, STAGED, "gradient has another layout"),
    "negated_grad": ({"grad_layout": lazily_negated}, STAGED, "gradient has another layout"),
    "sparse_16_bit": (SPARSE | {"dtype": torch.bfloat16}, STAGED, "sparse gradient"),
    "sparse": (SPARSE, TORCH, "sparse gradient"),
    "sparse_parameter": ({"layout": torch.Tensor.to_sparse}, TORCH, "layout torch.sparse_coo"),
    "wrapper": ({"layout": Wrapper}, TORCH, "tensor subclass Wrapper"),
    "meta": ({"layout": on_meta}, TORCH, "device meta"),
}


@only(named("sgd_momentum"))
@pytest.mark.parametrize(("kind", "path", "why"), TENSORS.values(), ids=TENSORS)
def test_each_kind_of_tensor_takes_the_path_that_is_told(run, kind, path, why):
    check_explanation(run.build([param_with_grad(run, **kind)], weight_decay=0), path, why)


@only(named("adamw"))
def test_differentiable_is_left_to_torch(run):
    param = run.values(SHAPE)
    param.grad = run.values(SHAPE)
    check_explanation(run.build([param], differentiable=True), TORCH, "differentiable=True")


@only(named("adamw"))
def test_state_in_another_layout_is_staged(run):
    run.warm_up(run.new_params([SHAPE]))
    state = run.opt.state[run.params[0]]
    state["exp_avg"] = reverse_strides(state["exp_avg"])
    check_explanation(run.opt, STAGED, "state has another layout")


@only(named("amsgrad"))
def test_layout_of_a_buffer_that_is_switched_off_does_not_count(run):
    run.warm_up(run.new_params([SHAPE]))
    state = run.opt.state[run.params[0]]
    state["max_exp_avg_sq"] = reverse_strides(state["max_exp_avg_sq"])
    run.opt.param_groups[0]["amsgrad"] = False
    check_explanation(run.opt, KERNEL, "^dense$")


@pytest.mark.parametrize(
    ("algorithm", "kind", "why"),
    [
        (*named("adam"), SPARSE, "sparse gradient"),
        (*named("adam_uncorrected"), {"layout": Wrapper}, "bias_correction"),
    ],
    ids=["sparse_gradient", "option_that_torch_lacks"],
)
def test_step_that_will_be_refused_is_not_told_as_a_path(run, kind, why):
    check_explanation(run.build([param_with_grad(run, **kind)]), REFUSED, why)


@only(named("adamw"))
@cases("partial_grad", [False, True])
def test_dtensor_is_told_by_its_local_part(run, mesh, partial_grad):  # noqa: F811
    dtensor = pytest.importorskip("torch.distributed.tensor")
    placements = (
        [dtensor.Replicate(), dtensor.Partial()] if partial_grad else [dtensor.Shard(0)] * 2
    )
    weights, grad = (dtensor.DTensor.from_local(run.values((6,)), mesh, [p]) for p in placements)
    param = nn.Parameter(weights)
    param.grad = grad
    opt = run.build([param])
    redistribute = dtensor.DTensor.redistribute
    with mock.patch.object(
        dtensor.DTensor, "redistribute", autospec=True, side_effect=redistribute
    ) as copied:
        assert path_taken(opt) == KERNEL
    assert copied.called == partial_grad
    (row,) = explained(opt)
    assert path_told(row) == (STAGED if partial_grad else KERNEL)
    assert ("Partial" if partial_grad else "dense local shard") in row["Why"]
    assert (row["Elements"], row["State bytes"]) == ("6", str(2 * 6 * 4 + 4))


def test_cpu_kernel_is_named_by_its_instruction_set(instruction_set):
    (row,) = explained(fused_optim.Adam([torch.ones(3)]))
    assert row["Path"] == f"CPU kernel ({instruction_set})"
    assert row["Why"] == "dense; no gradient to judge"


@pytest.mark.cuda
def test_cuda_kernel_is_named_by_its_gpu():
    (row,) = explained(fused_optim.Adam([torch.ones(3, device="cuda")]))
    assert row["Path"] == f"CUDA kernel ({torch.cuda.get_device_name()})"


@only(ONE_PER_CLASS)
@cases(("dtype", "width"), [(torch.float64, 8), (torch.bfloat16, 2), (torch.float16, 4)])
def test_bytes_of_state(run, dtype, width):
    run.warm_up(run.new_params([(1000,), (20, 50)], dtype))
    counts = 2 if dtype in NARROW or "step" in run.algorithm.state_keys else 0
    counts += 2 * len(run.algorithm.scalars)
    (row,) = explained(run.opt)
    assert row["State bytes"] == f"{2000 * width * len(run.algorithm.buffers) + 4 * counts:,}"


@only(named("sgd_momentum"))
def test_sparse_state_counts_its_values_and_indices(run):
    param = torch.zeros(1000, device=run.device)
    param.grad = param.index_fill(0, torch.arange(3, device=run.device), 1).to_sparse()
    opt = run.build([param], weight_decay=0)
    opt.step()
    assert explained(opt)[0]["State bytes"] == str(3 * (4 + 8))


@only(named("adamw"))
def test_one_row_for_each_group_dtype_and_path(run):
    first = [*run.new_params([(1000,), (500,)]), *run.new_params([(7,)], torch.bfloat16)]
    second = [*run.new_params([(3,)]), nn.Parameter(with_gaps(run.values((5,))))]
    run.start([{"params": first}, {"params": []}, {"params": second}])
    columns = ("Group", "Tensors", "Elements", "Dtype", "State bytes")
    assert [(*map(row.get, columns), path_told(row)) for row in explained(run.opt)] == [
        ("0", "2", "1,500", "float32", "0", KERNEL),
        ("0", "1", "7", "bfloat16", "0", KERNEL),
        ("2", "1", "3", "float32", "0", KERNEL),
        ("2", "1", "5", "float32", "0", STAGED),
    ]
    assert not run.opt.state, "explaining made state"


@cases("kind", [torch.optim.AdamW, fused_optim.LBFGS])
def test_class_of_torch_is_told_apart(kind):
    (row,) = explained(kind([torch.ones(3)]))
    assert (row["Path"], row["Why"]) == (TORCH, f"{kind.__name__} is not a fused_optim class")


@only(named("adamw"))
@pytest.mark.usefixtures("mesh")
def test_zero_redundancy_optimizer_is_told_by_the_share_of_this_rank(run):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    zero = ZeroRedundancyOptimizer(run.new_params([(6,), (5,)]), run.algorithm.fused_class)
    (row,) = explained(zero)
    assert (row["Tensors"], row["Elements"], path_told(row)) == ("1", "6", KERNEL)


@only(named("adamw"))
def test_wrappers_within_wrappers_are_seen_through(run):
    class Wrapping(torch.optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer = optimizer

    run.warm_up()
    assert explained(SimpleNamespace(optimizer=Wrapping(run.opt))) == explained(run.opt)
