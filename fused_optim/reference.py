"""Every rule in plain NumPy, in float64, as its paper writes it. The kernels are tested on these.

Each function takes the weights `theta`, their gradient `g` and a `state` dict that starts empty
and that it updates. It returns the new weights. Settings and state have torch.optim's names.

>>> theta, state = np.array([1.0, -1.0]), {}
>>> for _ in range(2):
...     theta = adam(theta, 2 * theta, state, lr=0.1)  # the gradient of theta**2
>>> theta.round(3)
array([ 0.8, -0.8])
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
State = dict[str, Any]


def adam(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
    bias_correction: bool = True,
    maximize: bool = False,
) -> Array:
    """Kingma and Ba, 2015, Algorithm 1. AMSGrad: Reddi et al., 2018, with Adam's corrections."""
    beta1, beta2 = betas
    g = _descent_gradient(theta, g, 0 if decoupled_weight_decay else weight_decay, maximize)
    if decoupled_weight_decay:
        theta = theta * (1 - lr * weight_decay)
    t = state["step"] = state.get("step", 0) + 1
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g**2
    if amsgrad:
        v = state["max_exp_avg_sq"] = np.maximum(state.get("max_exp_avg_sq", 0), v)
    if bias_correction:
        m, v = m / (1 - beta1**t), v / (1 - beta2**t)
    return np.asarray(theta - lr * m / (np.sqrt(v) + eps))


def adamw(
    theta: Array, g: Array, state: State, *, weight_decay: float = 1e-2, **settings: Any
) -> Array:
    """Loshchilov and Hutter, 2019, with the decay scaled by `lr`."""
    return adam(theta, g, state, weight_decay=weight_decay, decoupled_weight_decay=True, **settings)


def sgd(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    maximize: bool = False,
) -> Array:
    """Sutskever et al., 2013, with `lr` outside the velocity, which starts as the gradient."""
    g = _descent_gradient(theta, g, weight_decay, maximize)
    if momentum:
        v = state.get("momentum_buffer")
        v = state["momentum_buffer"] = g if v is None else momentum * v + (1 - dampening) * g
        g = g + momentum * v if nesterov else v
    return np.asarray(theta - lr * g)


def rmsprop(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum: float = 0,
    centered: bool = False,
    maximize: bool = False,
) -> Array:
    """Tieleman and Hinton, 2012. Centering and momentum: Graves, 2013."""
    g = _descent_gradient(theta, g, weight_decay, maximize)
    state["step"] = state.get("step", 0) + 1
    v = state["square_avg"] = alpha * state.get("square_avg", 0) + (1 - alpha) * g**2
    if centered:
        mean = state["grad_avg"] = alpha * state.get("grad_avg", 0) + (1 - alpha) * g
        v = v - mean**2
    delta = g / (np.sqrt(v) + eps)
    if momentum:
        delta = state["momentum_buffer"] = momentum * state.get("momentum_buffer", 0) + delta
    return np.asarray(theta - lr * delta)


def adagrad(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 1e-2,
    lr_decay: float = 0,
    weight_decay: float = 0,
    initial_accumulator_value: float = 0,
    eps: float = 1e-10,
    maximize: bool = False,
) -> Array:
    """Duchi et al., 2011, in its diagonal form."""
    g = _descent_gradient(theta, g, weight_decay, maximize)
    t = state["step"] = state.get("step", 0) + 1
    total = state["sum"] = state.get("sum", initial_accumulator_value) + g**2
    return np.asarray(theta - lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(total) + eps))


def adadelta(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0,
    maximize: bool = False,
) -> Array:
    """Zeiler, 2012, Algorithm 1, which has lr = 1."""
    g = _descent_gradient(theta, g, weight_decay, maximize)
    state["step"] = state.get("step", 0) + 1
    v = state["square_avg"] = rho * state.get("square_avg", 0) + (1 - rho) * g**2
    u = state.get("acc_delta", 0)
    delta = np.sqrt(u + eps) / np.sqrt(v + eps) * g
    state["acc_delta"] = rho * u + (1 - rho) * delta**2
    return np.asarray(theta - lr * delta)


def adamax(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    maximize: bool = False,
) -> Array:
    """Kingma and Ba, 2015, Algorithm 2, which has eps = 0."""
    beta1, beta2 = betas
    g = _descent_gradient(theta, g, weight_decay, maximize)
    t = state["step"] = state.get("step", 0) + 1
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
    u = state["exp_inf"] = np.maximum(beta2 * state.get("exp_inf", 0), np.abs(g) + eps)
    return np.asarray(theta - lr / (1 - beta1**t) * m / u)


def radam(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Array:
    """Liu et al., 2020, Algorithm 2, with torch's threshold of 5 for rho."""
    beta1, beta2 = betas
    g = _descent_gradient(theta, g, 0 if decoupled_weight_decay else weight_decay, maximize)
    if decoupled_weight_decay:
        theta = theta * (1 - lr * weight_decay)
    t = state["step"] = state.get("step", 0) + 1
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g**2
    delta = m / (1 - beta1**t)
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * t * beta2**t / (1 - beta2**t)
    if rho > 5:
        r = np.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        delta = delta * r * np.sqrt(1 - beta2**t) / (np.sqrt(v) + eps)
    return np.asarray(theta - lr * delta)


def nadam(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Array:
    """Dozat, 2016, with torch's schedule for the momentum, whose product torch keeps in float32."""
    beta1, beta2 = betas
    g = _descent_gradient(theta, g, 0 if decoupled_weight_decay else weight_decay, maximize)
    if decoupled_weight_decay:
        theta = theta * (1 - lr * weight_decay)
    t = state["step"] = state.get("step", 0) + 1
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (n * momentum_decay)) for n in (t, t + 1))
    product = state["mu_product"] = np.float64(
        np.float32(state.get("mu_product", 1)) * np.float32(mu)
    )
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g**2
    ahead = (1 - mu) * g / (1 - product) + next_mu * m / (1 - product * next_mu)
    return np.asarray(theta - lr * ahead / (np.sqrt(v / (1 - beta2**t)) + eps))


def lamb(
    theta: Array,
    g: Array,
    state: State,
    *,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.01,
    grad_averaging: bool = True,
    max_grad_norm: float | None = 1.0,
    trust_clip: bool = False,
    always_adapt: bool = False,
    caution: bool = False,
    decoupled_decay: bool = False,
) -> Array:
    """You et al., 2020, Algorithm 2, with timm's settings, for a model of one tensor."""
    beta1, beta2 = betas
    if max_grad_norm is not None:
        g = g / max(1, np.sqrt(np.sum(g**2)) / max_grad_norm)
    t = state["step"] = state.get("step", 0) + 1
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1 * grad_averaging) * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g**2
    if bias_correction:
        m, v = m / (1 - beta1**t), v / (1 - beta2**t)
    u = m / (np.sqrt(v) + eps)
    if caution and u.size:
        agrees = u * g > 0
        u = u * agrees / max(agrees.mean(), 1e-3)
    if decoupled_decay:
        theta = theta * (1 - lr * weight_decay)
    else:
        u = u + weight_decay * theta
    theta_norm, u_norm = np.sqrt(np.sum(theta**2)), np.sqrt(np.sum(u**2))
    adapts = (weight_decay != 0 or always_adapt) and theta_norm > 0 and u_norm > 0
    trust = theta_norm / u_norm if adapts else 1
    return np.asarray(theta - lr * (min(trust, 1) if trust_clip else trust) * u)


def _descent_gradient(theta: Array, g: Array, weight_decay: float, maximize: bool) -> Array:
    """The gradient of the cost to minimise, with its L2 penalty."""
    g = -g if maximize else g
    return g + weight_decay * theta if weight_decay else g
