"""16-bit parameters train as float32 ones do. Statistical bounds are five standard errors."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fused_optim
from tests.algorithms import ONE_PER_CLASS, named, with_buffers
from tests.exact import assert_rounded, check_step, flat, spacing
from tests.harness import NARROW, WIDE, Run, bits, buffer_keys, cases, only, through_disk

DRAWS = 8192

each_narrow = cases("dtype", NARROW)
each_grad_dtype = cases("grad_dtype", [None, torch.float32])
each_rounding = cases("rounding", [{}, {"stochastic_rounding": False}])


def constant(value, grad, dtype, device, size=1024, grad_dtype=None):
    param = nn.Parameter(torch.full((size,), value, dtype=torch.float64).to(dtype).to(device))
    param.grad_dtype = grad_dtype or dtype
    param.grad = torch.full_like(param, grad, dtype=param.grad_dtype)
    return param


def take_steps(opt, count):
    for _ in range(count):
        opt.step()


def mean(tensor):
    return flat([tensor]).mean()


def all_bit_patterns(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@each_narrow
@cases(("stochastic", "end"), [(True, 0.9), (False, 1.0)])
def test_updates_too_small_to_round_to_add_up(device, dtype, stochastic, end):
    param = constant(1.0, 1e-3, dtype, device)
    opt = fused_optim.AdamW([param], lr=1e-4, weight_decay=0, stochastic_rounding=stochastic)
    take_steps(opt, 1000)
    assert mean(param) == pytest.approx(end, abs=3e-3)


def test_bfloat16_second_moment_and_weights_decay(device):
    param = constant(1.0, 1.0, torch.bfloat16, device)
    opt = fused_optim.AdamW([param], lr=1e-6, weight_decay=100)
    opt.step()
    start = mean(opt.state[param]["exp_avg_sq"])
    param.grad.zero_()
    take_steps(opt, 1000)
    assert mean(opt.state[param]["exp_avg_sq"]) / start == pytest.approx(0.999**1000, rel=0.015)
    assert mean(param) == pytest.approx((1 - 1e-4) ** 1000, abs=3e-3)


@each_narrow
def test_every_algorithm_moves_as_far_as_in_float32(algorithm, device, dtype):
    moved = []
    for own_dtype in (torch.float32, dtype):
        run = Run(algorithm, device)
        param = constant(1.0, 0, own_dtype, device, size=2048)
        opt = run.build([param], lr=algorithm.settings["lr"] / 100)
        for _ in range(50):
            param.grad.copy_(run.values(param.shape, dtype) + 0.5)
            opt.step()
        moved.append(1 - flat([param]))
    want, got = moved
    error = 5 * np.std(got - want) / math.sqrt(want.size)
    assert abs(got.mean() - want.mean()) < error < want.mean() / 2


@each_narrow
@each_grad_dtype
@cases("sign", [1, -1])
@cases("start", ["one", "subnormal", "zero", "largest_subnormal"])
def test_rounding_is_unbiased(device, dtype, grad_dtype, start, sign):
    info = torch.finfo(dtype)
    units = {"zero": 0, "subnormal": 5, "largest_subnormal": 1 / info.eps - 1}
    value = 1.0 if start == "one" else units[start] * info.eps * info.smallest_normal
    unit = float(spacing(value, dtype))
    for fraction in (1 / 64, 0.25, 0.5, 0.9):
        param = constant(sign * value, -sign, dtype, device, DRAWS, grad_dtype)
        fused_optim.SGD([param], lr=fraction * unit).step()
        moved = (sign * flat([param]) - value) / unit
        assert set(moved) == {0, 1}
        assert abs(moved.mean() - fraction) < 5 * math.sqrt(fraction * (1 - fraction) / DRAWS)


class Coins:
    """Steps from 1 to halfway to the next number, so that each rounding is a fair coin."""

    def __init__(self, dtype, grad_dtype, device):
        self.param = constant(1, -1, dtype, device, DRAWS, grad_dtype)
        self.opt = fused_optim.SGD([self.param])

    @torch.no_grad()
    def toss(self, grad=1):
        self.opt.param_groups[0]["lr"] = torch.finfo(self.param.dtype).eps / 2 / grad
        self.param.fill_(1)
        self.param.grad.fill_(-grad)
        self.opt.step()
        return flat([self.param]) > 1


def assert_uncorrelated(sequences):
    correlations = np.corrcoef(sequences) - np.eye(len(sequences))
    assert np.abs(correlations).max() < 5 / math.sqrt(DRAWS)


@each_narrow
@each_grad_dtype
def test_noise_is_uncorrelated_between_neighbours_and_steps(device, dtype, grad_dtype):
    coins = Coins(dtype, grad_dtype, device)
    tosses = [coins.toss() for _ in range(12)]
    assert_uncorrelated([np.roll(toss, lag) for toss in tosses for lag in (0, 1, 2)])
    assert_uncorrelated([np.roll(tosses[0], lag) for lag in (0, 3, 4, 8, 16, 64, 1024, 2048)])


@each_narrow
@each_grad_dtype
def test_noise_keeps_changing_once_the_step_count_has_stopped(device, dtype, grad_dtype):
    coins = Coins(dtype, grad_dtype, device)
    coins.toss()
    for state in coins.opt.state.values():
        state["step"].fill_(2**24)
    assert_uncorrelated([coins.toss(grad) for grad in (1, 2, 4, 1.5, 1.25)])
    assert {float(state["step"]) for state in coins.opt.state.values()} == {2**24}


@each_narrow
@each_rounding
def test_every_float32_rounds_to_a_neighbour_or_as_torch_rounds_it(device, dtype, rounding):
    patterns = all_bit_patterns(dtype)[::29].double()
    patterns = patterns[patterns.abs() < torch.finfo(dtype).max]
    unit = torch.from_numpy(spacing(patterns.numpy(), dtype)) * patterns.sign()
    exact = torch.cat([patterns + unit * f for f in (0, 0.49, 0.5, 0.51, 0.999)]).float()
    param = constant(0, 0, dtype, device, len(exact), torch.float32)
    param.grad.copy_(-exact)
    fused_optim.SGD([param], lr=1, **rounding).step()
    assert_rounded([param], flat([exact]), 0, not rounding, "weights")
    assert not rounding or torch.equal(param.cpu(), exact.to(dtype))


@each_rounding
@cases("sign", [1, -1])
def test_float16_overflows_to_infinity(device, sign, rounding):
    param = constant(sign * 65504, -sign, torch.float16, device, size=70)
    fused_optim.SGD([param], lr=32, **rounding).step()
    assert (param == sign * math.inf).all()


@each_narrow
@each_rounding
def test_zero_lr_leaves_every_bit_pattern_its_value(run, dtype, rounding):
    patterns = all_bit_patterns(dtype)
    run.start([nn.Parameter(patterns.to(run.device, copy=True))], lr=0, weight_decay=0, **rounding)
    run.step()
    np.testing.assert_array_equal(flat(run.params), flat([patterns]))


def nans(dtype):
    """Among them the payloads that rounding could carry into the sign, or cut to an infinity."""
    if dtype in NARROW:
        patterns = all_bit_patterns(dtype)
        patterns = patterns[patterns.isnan()]
        return torch.cat([patterns[:: len(patterns) // 16], patterns[-1:], patterns[:1]])
    if dtype == torch.float64:
        return torch.tensor([math.nan, -math.nan], dtype=dtype)
    positive = torch.tensor([0x7F800001, 0x7F80FFFF, 0x7FC00000, 0x7FFF8000, 0x7FFFFFFF])
    return torch.cat([positive, positive - 2**31]).to(torch.int32).view(dtype)


def plant(tensor, values):
    """In every third element, so that each has sound neighbours, on either side of a word."""
    slots = tensor.detach()[1::3]
    slots.copy_(values.repeat(len(slots))[: len(slots)])


@cases(
    ("dtype", "grad_dtype"),
    [(dtype, dtype) for dtype in WIDE + NARROW] + [(dtype, torch.float32) for dtype in NARROW],
)
@each_rounding
def test_nan_and_infinity_propagate_within_their_element(run, dtype, grad_dtype, rounding):
    for place in ["infinite gradient", "gradient", "weights", *run.algorithm.buffers]:
        run.start(run.new_params([(131,)], dtype, grad_dtype), **rounding)
        run.step()
        run.set_grads()
        (param,) = run.params
        buffer = run.opt.state[param].get(place, param)
        if place == "infinite gradient":
            plant(param.grad, torch.tensor([math.inf, -math.inf, math.inf]))
        else:
            tensor = param.grad if place == "gradient" else buffer
            plant(tensor, nans(tensor.dtype))
        check_step(run)
        sound = param.isfinite() & buffer.isfinite()  # RAdam's first steps do not read one buffer
        assert sound.tolist() == [index % 3 != 1 for index in range(131)], place


@cases("dtype", WIDE + NARROW)
def test_infinite_weight_stays_infinite_without_weight_decay(run, dtype):
    """Attention masks are sometimes stored as parameters."""
    run.start(run.new_params([(70,)], dtype), weight_decay=0)
    plant(run.params[0], torch.tensor([math.inf, -math.inf]))
    for _ in range(2):
        run.set_grads()
        check_step(run)
    assert run.params[0][1::3].isinf().all()


@each_narrow
def test_runs_repeat_and_leave_the_generators_of_torch_alone(algorithm, device, dtype):
    def generator_states():
        on_gpu = [torch.cuda.get_rng_state()] if device.type == "cuda" else []
        return [bits(state) for state in [torch.get_rng_state(), *on_gpu]]

    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = generator_states()
        run = Run(algorithm, device)
        run.warm_up(run.new_params(dtype=dtype))
        assert generator_states() == before
        results.append(run.stored_bits())
    assert results[0] == results[1]


@only(with_buffers())
@cases("save", [through_disk, dict])
def test_float32_state_of_float16_survives_loading(run, save):
    run.warm_up(run.new_params(dtype=torch.float16))
    before = run.stored_bits()
    run.opt.load_state_dict(save(run.opt.state_dict()))
    assert run.stored_bits() == before
    for state in run.opt.state.values():
        assert {state[key].dtype for key in buffer_keys(state)} == {torch.float32}


@only(named("rmsprop_centered", "rmsprop_graves"))
@each_rounding
def test_centered_rmsprop_in_bfloat16_stays_finite_under_a_steady_gradient(run, rounding):
    run.start(run.new_params([(256,)], torch.bfloat16), lr=1e-4, weight_decay=0, **rounding)
    run.set_grads()
    take_steps(run.opt, 300)
    moved = (flat(run.history[0]) - flat(run.params)) * np.sign(flat([run.params[0].grad]))
    assert ((moved >= 0) & (moved < 2)).all()


@only(
    [*named("sgd", "adagrad"), *[a for a in ONE_PER_CLASS if a.fused_class._algorithm.takes_sparse]]
)
@each_narrow
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.filterwarnings("error:.*rounds to nearest")  # torch's code would
def test_sparse_gradient_teaches_its_own_rows_only(algorithm, device, dtype):
    rows, others = [1, 4, 1], [0, 2, 3, 5]
    moved = []
    for build, own_dtype in [(algorithm.build_torch, torch.float32), (algorithm.build, dtype)]:
        param = nn.Parameter(torch.ones(6, 1024, dtype=own_dtype, device=device))
        opt = build([param], lr=2e-4, weight_decay=0)
        index = torch.tensor([rows], device=device)
        for _ in range(40):
            param.grad = torch.sparse_coo_tensor(index, torch.ones_like(param[rows]), param.shape)
            opt.step()
        moved.append(1 - flat([param[[1, 4]]]))
    want, got = moved
    error = 5 * np.std(got - want) / math.sqrt(want.size)
    assert abs(got.mean() - want.mean()) < error < want.mean() / 2
    assert (param[others] == 1).all()
    for key in algorithm.buffers:
        untouched = algorithm.settings.get("initial_accumulator_value", 0)
        assert (opt.state[param][key][others] == untouched).all()
