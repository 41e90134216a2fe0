"""Plays one scenario with torch's optimizer and with ours, on identical numbers.

    for run in pair:
        run.warm_up()
        ...
    pair.check()

The harness does not read our `opt.state` between steps, and it keeps replaced tensors alive, so
neither a state access nor a recycled address can hide a stale pointer.
"""

import contextlib
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

from tests.algorithms import IMPLEMENTATION_FLAGS

SHAPES = [(6, 6), (37,), (2, 3, 4, 5)]
NUMBERS = ("step", "mu_product")  # the keys of the state that are no arrays
WIDE = [torch.float32, torch.float64]
NARROW = [torch.bfloat16, torch.float16]
TOLERANCE = {
    torch.float64: {"rtol": 1e-11, "atol": 1e-13},
    torch.float32: {"rtol": 1e-5, "atol": 2e-6},
    torch.float16: {"rtol": 4e-3, "atol": 4e-3},
    torch.bfloat16: {"rtol": 3e-2, "atol": 3e-2},
}


def _label(value):
    if isinstance(value, dict):
        return ",".join(f"{key}={setting}" for key, setting in value.items()) or "default"
    return getattr(value, "__name__", None) or str(value).removeprefix("torch.")


def cases(names, values, **options):
    return pytest.mark.parametrize(names, values, ids=_label, **options)


def only(algorithms, fixture="algorithm"):
    """Narrows `algorithm` (and with it `run`), `pair` or `uneven_pair` to these rows."""
    return cases(fixture, algorithms, indirect=True)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def snapshot(tensor):
    return tensor.detach().to_dense().to("cpu", copy=True)


def bits(tensor):
    values = snapshot(tensor).flatten().clone(memory_format=torch.contiguous_format)
    return values.view(torch.uint8).numpy().tobytes()


def buffer_keys(state):
    return [key for key, value in state.items() if key not in NUMBERS and torch.is_tensor(value)]


def through_disk(checkpoint, map_location="cpu"):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, map_location=map_location, weights_only=True)


def pickled(original):
    return pickle.loads(pickle.dumps(original))


def assert_close(got, want, where="", tolerance=None):
    """A NaN never passes. A sparse tensor, such as torch's momentum, equals its dense form."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), where
    got, want = snapshot(got), snapshot(want)
    tolerance = tolerance or TOLERANCE[want.dtype.to_real()]
    if not torch.allclose(got, want, **tolerance):  # much the quicker of the two
        torch.testing.assert_close(got, want, **tolerance, msg=lambda text: f"{where}: {text}")


class Run:
    """One optimizer, its parameters, and a repeatable stream of numbers."""

    shapes = SHAPES

    def __init__(self, algorithm, device="cpu", is_torch=False):
        self.algorithm = algorithm
        self.device = torch.device(device)
        self.is_torch = is_torch
        self.rng = torch.Generator().manual_seed(0)
        self.history = []
        self.retired = []
        self.old_grads = []
        self.opt = None
        self.settings = None

    @property
    def params(self):
        return [p for group in self.opt.param_groups for p in group["params"]]

    def draw(self, shape):
        """Random signs, sizes in [0.5, 1.5): keeps every update well conditioned."""
        x = torch.rand(shape, generator=self.rng, dtype=torch.float64) * 2 - 1
        return x + 0.5 * x.sign()

    def values(self, shape, dtype=torch.float32):
        x = self.draw(shape)
        if dtype.is_complex:
            x = torch.complex(x, self.draw(shape))
        return x.to(dtype).to(self.device)

    def new_params(self, shapes=None, dtype=torch.float32, grad_dtype=None):
        params = [nn.Parameter(self.values(shape, dtype)) for shape in shapes or self.shapes]
        if grad_dtype is not None:
            for p in params:
                p.grad_dtype = grad_dtype
        return params

    def build(self, params, use_torch=False, **overrides):
        self.settings = self.algorithm.settings | overrides
        if self.is_torch or use_torch:
            return self.algorithm.build_torch(params, **overrides)
        return self.algorithm.build(params, **overrides)

    def start(self, params=None, **overrides):
        self.opt = self.build(self.new_params() if params is None else params, **overrides)
        self.record()

    def warm_up(self, params=None, **overrides):
        """Step often enough for any cache to be built and then reused."""
        self.start(params, **overrides)
        self.step(3)

    def resume(self, params, checkpoint, **overrides):
        self.opt = self.build(params, **overrides)
        self.load(checkpoint)

    def load(self, checkpoint):
        self.opt.load_state_dict(checkpoint)
        # Torch casts NAdam's scalar to float64 here, and so leaves the run that it has saved.
        for state in self.opt.state.values() if self.is_torch else ():
            if "mu_product" in state:
                state["mu_product"] = state["mu_product"].float()

    def set_grads(self, layout=None, skip=()):
        for index, p in enumerate(self.params):
            self.old_grads.append(p.grad)
            p.grad = None
            if p.requires_grad and index not in skip:
                grad = torch.empty_like(p, dtype=p.grad_dtype)
                grad.copy_(self.values(p.shape, p.grad_dtype))
                p.grad = layout(grad) if layout else grad

    def apply(self):
        if type(self.opt) is torch.optim.Adagrad:
            self._add_missing_sums()
        self.opt.step()
        self.record()

    def _add_missing_sums(self):
        """In some versions, torch's Adagrad creates state only in its constructor."""
        for p in self.params:
            if p.grad is not None and not self.opt.state.get(p):
                self.opt.state[p].update(self.algorithm.build_torch([p]).state[p])

    def step(self, count=1, layout=None, skip=()):
        for _ in range(count):
            self.set_grads(layout, skip)
            self.apply()

    def record(self):
        self.history.append([snapshot(p) for p in self.params])

    def retire(self, tensor):
        """This memory no longer belongs to the optimizer and must stay as it is."""
        self.retired.append((tensor.detach(), snapshot(tensor)))

    def stored_bits(self):
        """Every weight, buffer and step count, for comparing bit for bit."""
        entries = [{"weights": p, **self.opt.state.get(p, {})} for p in self.params]
        return [{key: bits(value) for key, value in entry.items()} for entry in entries]


class UnevenRun(Run):
    """Normal numbers, and parameters that fare differently.

    Parameter 1 misses steps 0 and 2, so it starts late and its count lags. Parameter 2 gets
    gradients near eps. The last one of the first group never gets a gradient.
    """

    shapes = ((33, 5), (7,), (1,), (), (0,), (131,), (3,))
    steps = 0

    def draw(self, shape):
        return torch.randn(shape, generator=self.rng, dtype=torch.float64)

    def set_grads(self, layout=None, skip=()):
        idle = len(self.opt.param_groups[0]["params"]) - 1
        late = [1] if self.steps in (0, 2) else []
        super().set_grads(layout, {idle, *late, *skip})
        self.params[2].grad.mul_(1e-7)
        self.steps += 1


class Pair:
    def __init__(self, algorithm, device="cpu"):
        self.algorithm = algorithm
        self.torch = Run(algorithm, "cpu", is_torch=True)
        self.ours = Run(algorithm, device)

    def __iter__(self):
        return iter([self.torch, self.ours])

    def check(self, state=True):
        """The weights agreed after every step, and the state does now."""
        got, want = self.ours.history, self.torch.history
        assert len(got) == len(want) > 1
        assert not all(map(torch.equal, want[0], want[-1])), "nothing moved"
        for n, frames in enumerate(zip(got, want, strict=True)):
            for i, (a, b) in enumerate(zip(*frames, strict=True)):
                assert_close(a, b, f"parameter {i} at record {n}")
        for tensor, before in self.ours.retired:
            assert torch.equal(tensor.cpu(), before), "wrote to retired memory"
        if state:
            self.check_state()

    def check_weights(self):
        for i, (p, q) in enumerate(zip(self.ours.params, self.torch.params, strict=True)):
            assert_close(p, q, f"parameter {i}")

    def check_state(self):
        for i, (p, q) in enumerate(zip(self.ours.params, self.torch.params, strict=True)):
            for key, value in self.torch.opt.state.get(q, {}).items():
                if key == "step":
                    assert float(self.ours.opt.state[p][key]) == float(value), f"step {i}"
                else:
                    assert_close(self.ours.opt.state[p][key], value, f"{key} {i}")


class UnevenPair(Pair):
    """Torch runs on the same device here, so that settings such as `capturable` apply to it."""

    def __init__(self, algorithm, device="cpu"):
        self.algorithm = algorithm
        self.torch = UnevenRun(algorithm, device, is_torch=True)
        self.ours = UnevenRun(algorithm, device)

    def start(self, dtype):
        for run in self:
            run.start(run.new_params(dtype=dtype))

    def step(self, count=1):
        for run in self:
            run.step(count)

    def check_checkpoint(self):
        assert_same_checkpoint(self.ours, self.torch)

    def lockstep(self, count):
        for _ in range(count):
            self.step()
            self.check_checkpoint()

    def follow_schedule(self, makers):
        self.start(torch.float64)
        # With `capturable`, torch takes its powers of the betas in float32, which RAdam's rho
        # magnifies beyond the tolerance. Its plain code has the same equations, in double.
        (group,) = self.torch.opt.param_groups
        was_capturable = group.get("capturable")
        if was_capturable:
            group["capturable"] = False
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=r".*optimizer\.step\(\)")  # call order
            for run in self:
                schedulers = [make(run.opt) for make in makers]
                for _ in range(14):  # long enough for StepLR and a plateau's patience to act
                    run.step()
                    for scheduler in schedulers:
                        plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
                        scheduler.step(*[1.0] * plateau)
        if was_capturable:
            group["capturable"] = True
        self.check_checkpoint()


def has_tensor_setting(settings):
    return any(map(torch.is_tensor, [settings.get("lr"), *settings.get("betas", ())]))


def _plain(value):
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.item() if torch.is_tensor(value) else value


def assert_same_checkpoint(got, want):
    """The two runs agree in their weights and in all of `state_dict()`."""
    tolerance = None
    is_double = want.params[0].dtype.to_real() == torch.float64
    if is_double and (want.settings.get("capturable") or has_tensor_setting(want.settings)):
        tolerance = {"rtol": 1e-6, "atol": 5e-7}  # torch works out the step size in float32

    def compare(mine, theirs, where):
        assert mine.device == theirs.device, where
        assert_close(mine, theirs, f"{where} at record {len(want.history) - 1}", tolerance)

    for i, (p, q) in enumerate(zip(got.params, want.params, strict=True)):
        compare(p, q, f"parameter {i}")
    a, b = got.opt.state_dict(), want.opt.state_dict()
    assert a["state"].keys() == b["state"].keys(), "state is kept for different parameters"
    for i, entry in b["state"].items():
        assert a["state"][i].keys() == entry.keys(), f"state keys of parameter {i}"
        for key, value in entry.items():
            mine = a["state"][i][key]
            if key == "step":  # `fused` moves it to the GPU
                assert (mine.shape, mine.dtype) == (value.shape, value.dtype), f"step {i}"
                assert mine.item() == value.item(), f"step {i}"
            elif key in NUMBERS:  # torch's load moves it to the GPU, where it did not start
                compare(mine.cpu(), value.cpu(), f"{key} {i}")
            else:
                compare(mine, value, f"{key} {i}")
    for mine, group in zip(a["param_groups"], b["param_groups"], strict=True):
        assert mine.keys() == group.keys()
        for key in group.keys() - IMPLEMENTATION_FLAGS:
            assert _plain(mine[key]) == _plain(group[key]), f"group setting {key!r}"
