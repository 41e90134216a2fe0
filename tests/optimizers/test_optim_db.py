"""The configurations, schedulers and errors of the installed torch's own optimizer database.

Off CUDA, the database's CUDA-only configurations run too, without `capturable`.
"""

import copy
import importlib
import re
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.algorithms import IMPLEMENTATION_FLAGS, ONE_PER_CLASS
from tests.harness import (
    WIDE,
    UnevenPair,
    UnevenRun,
    assert_close,
    assert_same_checkpoint,
    cases,
    has_tensor_setting,
    through_disk,
)
from tests.layouts import channels_last, off_alignment, reverse_strides, with_gaps

pytest.importorskip("expecttest")
# The import freezes the flags of torch.backends for the whole process. Leaving this thaws them.
with torch.backends.__allow_nonbracketed_mutation():
    database = importlib.import_module("torch.testing._internal.common_optimizers")

INFO = {info.name: info for info in database.optim_db}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def case(device, *values, label):
    marks = [pytest.mark.cuda] if device == "cuda" else []
    label = re.sub(r"[^\w-]+", "_", label)
    return pytest.param(device, *values, id=f"{device}-{label}", marks=marks)


def configurations():
    """Each distinct configuration in the database, as a row like those of our own table."""
    for device in DEVICES:
        for algorithm in ONE_PER_CLASS:
            seen = set()
            for source in (device, "cuda"):
                for item in INFO[algorithm.class_name].optim_inputs_func(source):
                    settings = dict(item.kwargs)
                    if source != device:
                        settings.pop("capturable", None)
                    if (key := repr(sorted(settings.items()))) not in seen:
                        seen.add(key)
                        name = f"{algorithm.class_name}-{item.desc}"
                        yield device, replace(algorithm, name=name, settings=settings)


FLAGS = {
    "default": {},
    "forloop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


def torch_refuses(algorithm, implementation):
    settings = algorithm.settings
    needs_capturable = algorithm.class_name in ("Adam", "AdamW") and has_tensor_setting(settings)
    return implementation == "foreach" and needs_capturable and not settings.get("capturable")


def each_configuration(*implementations, where=lambda info, settings: True):
    found = [
        case(device, replace(row, settings=row.settings | FLAGS[name]), label=f"{row}-{name}")
        for device, row in configurations()
        for name in implementations
        if where(INFO[row.class_name], row.settings) and not torch_refuses(row, name)
    ]
    return pytest.mark.parametrize(("device", "algorithm"), found)


def test_importing_the_database_left_the_backend_flags_alone():
    assert not torch.backends.flags_frozen()


@cases("dtype", WIDE)
@each_configuration(*FLAGS)
def test_parity(device, algorithm, dtype):
    pair = UnevenPair(algorithm, device)
    pair.start(dtype)
    pair.check_checkpoint()  # only Adagrad has state before its first step
    pair.lockstep(6)


@each_configuration("default")
def test_awkward_layouts(device, algorithm):
    pair = UnevenPair(algorithm, device)
    for run in pair:
        tensors = [
            channels_last(run.values((2, 3, 4, 5))),
            reverse_strides(run.values((6, 9))),
            with_gaps(run.values((10, 5))),
            off_alignment(run.values((259,))),
            run.values((70001,)),
            run.values((3,)),
        ]
        run.start([nn.Parameter(tensor) for tensor in tensors])
        run.step(4, layout=torch.Tensor.contiguous)
    pair.check_checkpoint()


@cases("dtype", [torch.complex64, torch.complex128])
@each_configuration("default", "foreach", where=lambda info, _: info.supports_complex)
def test_complex(device, algorithm, dtype):
    pair = UnevenPair(algorithm, device)
    pair.start(dtype)
    pair.step(4)
    pair.check_checkpoint()


@cases("dtype", WIDE)
@pytest.mark.parametrize("torch_first", [True, False], ids=["from_torch", "to_torch"])
@each_configuration("default", "fused")
def test_state_dict_interchange(device, algorithm, torch_first, dtype):
    """Resumes in the other library, in an optimizer that has stepped with default settings."""
    flags = {k: v for k, v in algorithm.settings.items() if k in IMPLEMENTATION_FLAGS}
    source = UnevenRun(algorithm, device, is_torch=torch_first)
    target = UnevenRun(replace(algorithm, settings=flags), device, is_torch=not torch_first)
    unbroken = UnevenRun(algorithm, device, is_torch=True)
    for run in (source, target, unbroken):
        run.start(run.new_params(dtype=dtype))
        run.step(2 if run is target else 3)
    with torch.no_grad():
        for p, q in zip(target.params, source.params, strict=True):
            p.copy_(q)
    target.steps, target.rng = source.steps, source.rng
    target.load(through_disk(source.opt.state_dict(), map_location=None))
    assert_same_checkpoint(target, unbroken)
    for run in (target, unbroken):
        run.step(3)
    assert_same_checkpoint(target, unbroken)


@each_configuration("default")
def test_old_checkpoint(device, algorithm):
    """An early torch saved fewer group keys, and the step count as a Python int."""
    pair = UnevenPair(algorithm, device)
    pair.start(torch.float32)
    pair.step(3)
    old = through_disk(pair.torch.opt.state_dict(), map_location=None)
    for key in INFO[algorithm.class_name].not_og_supported_flags:
        old["param_groups"][0].pop(key, None)
    for state in old["state"].values():
        if "step" in state:
            state["step"] = int(state["step"])
    for run in pair:
        run.opt.load_state_dict(copy.deepcopy(old))
    pair.torch.opt.param_groups[0]["foreach"] = False
    pair.step(2)
    pair.check_checkpoint()


@pytest.mark.parametrize(
    ("device", "algorithm", "makers"),
    [
        case(device, row, makers, label=f"{row}-schedule{index}")
        for device, row in configurations()
        for index, makers in enumerate(INFO[row.class_name].scheduler_inputs)
    ],
)
def test_schedulers(device, algorithm, makers):
    UnevenPair(algorithm, device).follow_schedule(makers)


@each_configuration(
    "default",
    "foreach",
    where=lambda info, settings: info.supports_sparse and not settings.get("weight_decay"),
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients(device, algorithm):
    pair = UnevenPair(algorithm, device)
    pair.start(torch.float64)
    for t in range(4):
        rows = torch.tensor([[t, 20, t, 32 - t]], device=device)  # row t twice: uncoalesced
        for run in pair:
            run.set_grads()
            values = run.values((4, 5), torch.float64)
            grad = torch.sparse_coo_tensor(rows, values, (33, 5), check_invariants=True)
            run.params[0].grad = grad
            run.apply()
        pair.check_checkpoint()


@each_configuration("default", where=lambda info, _: "differentiable" in info.supported_impls)
def test_differentiable(device, algorithm):
    results = []
    for run in UnevenPair(algorithm, device):
        start, grad = (run.values((6,), torch.float64).requires_grad_() for _ in range(2))
        p = start.clone()
        p.grad = grad.clone()
        run.build([p], differentiable=True).step()
        derivatives = torch.autograd.grad(p.square().sum(), (start, grad), materialize_grads=True)
        results.append([p, *derivatives])
    for want, got in zip(*results, strict=True):
        assert_close(got, want, tolerance={"rtol": 1e-6, "atol": 1e-7})


def error_entries(algorithm, device):
    return INFO[algorithm.class_name].optim_error_inputs_func(device, torch.float32)


def error_raised_by(optimizer_class, entry):
    given = entry.optimizer_error_input
    with warnings.catch_warnings():
        if issubclass(entry.error_type, Warning):
            warnings.simplefilter("error", entry.error_type)
        if entry.error_on == database.OptimizerErrorEnum.STEP_ERROR:
            opt = optimizer_class(given.params, **given.kwargs)
            with pytest.raises(entry.error_type) as caught:
                opt.step()
        else:
            with pytest.raises(entry.error_type) as caught:
                optimizer_class(given.params, **given.kwargs)
    return caught


@pytest.mark.parametrize(
    ("device", "algorithm", "index"),
    [
        case(device, row, index, label=f"{row.class_name}{index}-{e.optimizer_error_input.desc}")
        for device in DEVICES
        for row in ONE_PER_CLASS
        for index, e in enumerate(error_entries(row, device))
    ],
)
def test_errors(device, algorithm, index):
    """Many entries pass params=None: settings must be checked before the parameters are read."""
    want = error_raised_by(algorithm.torch_class, error_entries(algorithm, device)[index])
    entry = error_entries(algorithm, device)[index]  # a fresh one, as groups get changed
    got = error_raised_by(algorithm.fused_class, entry)
    assert got.type is want.type
    assert got.match(entry.error_regex)
