"""Checks one step at a time against float64 arithmetic on the values that were actually stored.

Errors cannot add up that way, so even a 16-bit result is pinned to one or two bit patterns.
"""

import numpy as np
import torch

from tests.harness import NARROW, buffer_keys

# What the arithmetic itself may lose, relative to the old and the new value.
FLOAT32_SLACK = 16 * torch.finfo(torch.float32).eps
FLOAT64_SLACK = 1e-12


def flat(tensors):
    return torch.cat([t.detach().flatten() for t in tensors]).cpu().double().numpy()


def by_reference(algorithm, weights, grad, state, settings):
    return algorithm.reference(weights, grad, state, **settings)


def by_torch(algorithm, weights, grad, state, settings):
    param = torch.tensor(weights)
    param.grad = torch.tensor(grad)
    opt = algorithm.build_torch([param], **settings)
    opt.state[param] = {key: torch.tensor(v, dtype=torch.float64) for key, v in state.items()}
    opt.step()
    state.update({key: value.numpy() for key, value in opt.state[param].items()})
    return param.numpy()


def spacing(values, dtype):
    """The distance between the two numbers of `dtype` that lie around each value."""
    info = torch.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(values), info.smallest_normal))
    return np.ldexp(info.eps, exponent - 1)


def allowed_range(exact, slack, dtype, stochastic):
    low, high = exact - slack, exact + slack
    if dtype not in NARROW:
        return low, high
    down, up = (np.floor, np.ceil) if stochastic else (np.rint, np.rint)
    low_unit, high_unit = spacing(low, dtype), spacing(high, dtype)
    return down(low / low_unit) * low_unit, up(high / high_unit) * high_unit


def assert_rounded(tensors, exact, slack, stochastic, what):
    got = flat(tensors)
    low, high = allowed_range(exact, slack, tensors[0].dtype, stochastic)
    right = (low <= got) & (got <= high)
    right = np.where(np.isinf(exact), got == exact, right)
    right = np.where(np.isnan(exact), np.isnan(got), right)
    if not right.all():
        at = np.argmin(right)
        starts = np.cumsum([0, *(t.numel() for t in tensors)])
        index = np.searchsorted(starts, at, side="right") - 1
        raise AssertionError(
            f"{what}: {np.sum(~right)} wrong, first element {at - starts[index]} of tensor {index} "
            f"{tuple(tensors[index].shape)}: {got[at]} for {exact[at]}"
        )


@np.errstate(all="ignore")
def check_step(run, oracle=by_reference, step=None):
    """Steps on the gradients in place. The parameters share their dtype, settings and count."""
    params, settings = run.params, dict(run.settings)
    stochastic = settings.pop("stochastic_rounding", True)
    states = [run.opt.state.get(p, {}) for p in params]
    before = {key: flat(state[key] for state in states) for key in buffer_keys(states[0])}
    count = float(states[0].get("step", 0))
    weights, grad = flat(params), flat(p.grad for p in params)
    exact_state = before | ({"step": count} if count or before else {})
    exact_state |= {key: float(states[0][key]) for key in run.algorithm.scalars if before}
    exact_weights = oracle(run.algorithm, weights, grad, exact_state, settings)

    (step or run.opt.step)()

    dtype = params[0].dtype
    slack = FLOAT64_SLACK if dtype == torch.float64 else FLOAT32_SLACK
    # The terms of an update are of the size of lr, however nearly they cancel.
    size = np.abs(weights) + np.abs(exact_weights) + settings["lr"]
    assert_rounded(params, exact_weights, slack * size, stochastic, "weights")
    np.testing.assert_array_equal(flat(p.grad for p in params), grad)

    keys = {*run.algorithm.state_keys, *(["step"] if dtype in NARROW else [])}
    states = [run.opt.state.get(p, {}) for p in params]
    assert all(state.keys() == keys for state in states)
    for key in run.algorithm.scalars:
        np.testing.assert_allclose(flat(state[key] for state in states), exact_state[key], slack)
    for key in run.algorithm.buffers:
        buffers = [state[key] for state in states]
        assert {b.dtype for b in buffers} == {torch.float32 if dtype == torch.float16 else dtype}
        size = np.abs(before.get(key, 0)) + np.abs(exact_state[key])
        assert_rounded(buffers, exact_state[key], slack * size, stochastic, key)
    if "step" in keys:
        assert set(flat(state["step"] for state in states)) == {count + 1}


def check_steps(run, count, oracle=by_reference, step=None):
    for _ in range(count):
        run.set_grads()
        check_step(run, oracle, step)
