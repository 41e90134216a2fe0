"""What narrow state does over many steps."""

import pytest
import torch

from tests.algorithms import BY_NAME, named
from tests.harness import cases, only
from tests.options.formats import full_weights, saved_states

SIZE = 8192
each_narrow_state = cases("state_dtype", [torch.bfloat16, torch.int8])
each_rule = only(
    named(
        "adam",
        "amsgrad",
        "sgd_momentum",
        "rmsprop_momentum",
        "adagrad",
        "adadelta",
        "adamax",
        "radam",
    )
)


def start(algorithm, device, dtype=torch.float32, **options):
    param = torch.linspace(1, 2, SIZE).to(device, dtype)
    return param, algorithm.build([param], **{"weight_decay": 0, "lr": 1e-3} | options)


def feed(opt, param, grad, steps=1):
    param.grad = grad.to(param)
    for _ in range(steps):
        opt.step()


def normal(rng):
    return torch.randn(SIZE, generator=rng)


@each_narrow_state
@cases(
    ("name", "buffer", "slow"),
    [
        ("adam", "exp_avg", {"betas": (0.999, 0.999)}),
        ("adam", "exp_avg_sq", {}),
        ("sgd_momentum", "momentum_buffer", {"momentum": 0.999}),
        ("rmsprop", "square_avg", {"alpha": 0.999}),
        ("adadelta", "acc_delta", {"rho": 0.999}),
        ("adamax", "exp_inf", {}),
    ],
)
def test_moments_decay_without_bias(device, name, buffer, slow, state_dtype):
    """Rounded to nearest, they would not decay at all."""
    param, opt = start(BY_NAME[name], device, state_dtype=state_dtype, **slow)
    feed(opt, param, torch.linspace(1, 2, SIZE))
    before = saved_states(opt)[0][buffer].double()
    feed(opt, param, torch.zeros(SIZE), 700)
    ratios = saved_states(opt)[0][buffer].double() / before
    standard_error = ratios.std().item() / SIZE**0.5
    assert standard_error < 0.005
    assert ratios.mean().item() == pytest.approx(0.999**700, abs=4 * standard_error)


@each_narrow_state
@each_rule
def test_state_and_progress_track_float32(algorithm, device, state_dtype):
    (wide, wide_opt), (narrow, narrow_opt) = runs = [
        start(algorithm, device, state_dtype=dtype) for dtype in (torch.float32, state_dtype)
    ]
    origin, rng = wide.clone(), torch.Generator().manual_seed(0)
    for _ in range(300):
        grad = normal(rng) + 0.5
        for param, opt in runs:
            feed(opt, param, grad)
    assert (narrow - origin).mean().item() == pytest.approx((wide - origin).mean().item(), rel=0.03)
    # Adadelta's acc_delta divides by a rounded value, so unbiased rounding does not fix its mean.
    for name in set(algorithm.buffers) - {"acc_delta"}:
        got, want = (
            saved_states(o)[0][name].double().mean().item() for o in (narrow_opt, wide_opt)
        )
        assert got == pytest.approx(want, rel=0.03), name


@cases("dtype", [torch.float32, torch.bfloat16])
@cases("master_weights", [False, True])
@each_rule
def test_idle_weights_never_drift(algorithm, device, dtype, master_weights):
    """Each block has weights that are always busy, idle after the first step, and always idle."""
    param, opt = start(
        algorithm, device, dtype, state_dtype=torch.int8, master_weights=master_weights
    )
    role, origin = torch.arange(SIZE) % 3, param.clone()
    grad = normal(torch.Generator().manual_seed(0))
    feed(opt, param, grad * (role != 2))
    feed(opt, param, grad * (role == 0), 200)
    settled = full_weights(opt, param)
    feed(opt, param, grad * (role == 0), 200)
    now = full_weights(opt, param)
    assert torch.equal(now[role != 0], settled[role != 0])
    assert torch.equal(param[role == 2], origin[role == 2])
    assert not torch.equal(now, settled)


def heavy_tailed(rng):
    return normal(rng) * torch.exp(5 * normal(rng))


def mostly_zero(rng):
    return heavy_tailed(rng) * (torch.rand(SIZE, generator=rng) < 0.01)


def rare_rows(rng):
    """As in an embedding table, with several rows to a block."""
    return normal(rng) * (torch.rand(SIZE // 16, generator=rng) < 0.02).repeat_interleave(16)


@cases("draw", [heavy_tailed, mostly_zero, rare_rows])
@only(named("adam", "amsgrad", "rmsprop_momentum", "rmsprop_graves", "adadelta", "adamax"))
def test_no_update_explodes(algorithm, device, draw):
    largest = {}
    for state_dtype in (torch.float32, torch.int8):
        param, opt = start(algorithm, device, state_dtype=state_dtype)
        rng, moves = torch.Generator().manual_seed(0), []
        for _ in range(100):
            feed(opt, param.zero_(), draw(rng))
            moves.append(param.abs().max())
        largest[state_dtype] = torch.stack(moves).max().item()
    assert 0 < largest[torch.int8] < 2 * largest[torch.float32]


def test_slow_average_of_bfloat16_weights_keeps_moving(device):
    param, opt = start(BY_NAME["sgd"], device, torch.bfloat16, ema_decay=0.999)
    feed(opt, param.fill_(1), torch.zeros(SIZE), 500)
    feed(opt, param.fill_(1.25), torch.zeros(SIZE), 500)
    expected = 1 + 0.25 * (1 - 0.999**500) / (1 - 0.999**1000)
    assert (opt.state[param]["ema"] - expected).abs().max() < 500 * torch.finfo().eps
