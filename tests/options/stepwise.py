"""tests/exact.py for the options: one step against float64 arithmetic on the stored values."""

import numpy as np
import torch

from _fused_optim import least_coded_size
from fused_optim._options import Options
from tests.exact import FLOAT32_SLACK, FLOAT64_SLACK, assert_rounded, flat, spacing
from tests.harness import bits
from tests.options.formats import full_weights, saved_states

NEVER_NEGATIVE = {"exp_avg_sq", "exp_inf", "square_avg", "acc_delta"}
# How far below the largest value of its block a code still reaches.
SIGNED_RANGE, UNSIGNED_RANGE = 2.0**-15, 2.0**-31


def stays_wide(algorithm):
    settings = algorithm.settings
    amsgrad = {"exp_avg_sq", "max_exp_avg_sq"} if settings.get("amsgrad") else set()
    centered = {"square_avg", "grad_avg"} if settings.get("centered") else set()
    return {"sum"} | amsgrad | centered


def expected_dtype(algorithm, name, param, state_dtype):
    if state_dtype is None:
        return torch.float32 if param.dtype == torch.float16 else param.dtype
    wide = name in stays_wide(algorithm) or param.numel() < least_coded_size
    return torch.bfloat16 if wide and state_dtype is torch.int8 else state_dtype


def slack_of(tensor):
    return FLOAT64_SLACK if tensor.dtype == torch.float64 else FLOAT32_SLACK


def assert_coded(values, exact, slack, name):
    got = flat([values])
    low, high = exact - slack, exact + slack
    low_unit, high_unit = (16 * spacing(end, torch.bfloat16) for end in (low, high))
    low, high = np.floor(low / low_unit) * low_unit, np.ceil(high / high_unit) * high_unit
    top = np.abs(got).max()
    if name in NEVER_NEGATIVE:
        right = (low <= got) & (got <= np.maximum(high, top * UNSIGNED_RANGE))
    else:
        flushed = (got == 0) & (np.abs(exact) <= top * SIGNED_RANGE)
        right = (low <= got) & (got <= high) | flushed
    at = np.argmin(right)
    assert right.all(), f"{name} of {tuple(values.shape)} at {at}: {got[at]} for {exact[at]}"


def exact_norm(params):
    return np.linalg.norm(flat(p.grad.to_dense() for p in params if p.grad is not None))


class Prediction:
    """What the next step must do to one parameter."""

    def __init__(self, run, param, saved, norm):
        self.run, self.param = run, param
        settings = dict(run.settings)
        self.options = {key: settings.pop(key) for key in Options.__optional_keys__ & {*settings}}
        self.grad_bits = bits(param.grad)
        self.old = {key: flat([value]) for key, value in saved.items()}
        self.old["weights"] = flat([full_weights(run.opt, param)])
        self.new = {key: self.old[key] for key in run.algorithm.state_keys if key in saved}
        self.counts_in_group = not run.opt._algorithm.counts and "step" in run.algorithm.state_keys
        if self.counts_in_group:
            self.new["step"] = float(run.opt.param_groups[0].get("step", 0))

        grad = flat([param.grad.to_dense()])
        if "max_grad_norm" in run.algorithm.settings:  # the clipping here is that of all tensors
            settings["max_grad_norm"] = None
        if limit := self.options.get("max_grad_norm"):
            grad = grad * min(1, limit / (norm + 1e-6))
        self.weights = run.algorithm.reference(self.old["weights"], grad, self.new, **settings)
        self.size = np.abs(self.old["weights"]) + np.abs(self.weights) + settings["lr"]

    def check(self, saved):
        param, options = self.param, self.options
        stochastic = options.get("stochastic_rounding", True)
        has_master = options.get("master_weights", False) and param.dtype == torch.bfloat16
        assert ("master_bits" in saved) == has_master
        weights = full_weights(self.run.opt, param)
        assert_rounded([weights], self.weights, slack_of(param) * self.size, stochastic, "weights")
        assert bits(param.grad) == self.grad_bits
        if "step" in self.new:
            holder = self.run.opt.param_groups[0] if self.counts_in_group else saved
            assert holder["step"].item() == self.new["step"]
        for name in self.run.algorithm.buffers:
            self._check_buffer(name, saved[name], stochastic)
        if "ema_decay" in options:
            self._check_average(saved, options["ema_decay"])

    def _check_buffer(self, name, values, stochastic):
        state_dtype = self.options.get("state_dtype")
        dtype = expected_dtype(self.run.algorithm, name, self.param, state_dtype)
        exact, held = self.new[name], self.run.opt.state[self.param]
        slack = slack_of(values) * (np.abs(self.old.get(name, 0)) + np.abs(exact))
        if dtype is torch.int8:
            assert held[name].codes.element_size() == 1
            assert_coded(values, exact, slack, name)
        else:
            assert (type(held[name]), held[name].dtype) == (torch.Tensor, dtype)
            assert_rounded([values], exact, slack, stochastic, name)

    def _check_average(self, saved, decay):
        """It takes in the new weights before they are rounded to 16 bits."""
        count, old = self.old.get("ema_step", 0) + 1, self.old.get("ema", 0)
        exact = old + (self.weights - old) * (1 - decay) / (1 - decay**count)
        assert saved["ema_step"].item() == count
        assert saved["ema"].dtype == torch.promote_types(self.param.dtype, torch.float32)
        slack = slack_of(self.param) * (self.size + np.abs(old))
        assert_rounded([saved["ema"]], exact, slack, False, "ema")


def check_steps(run, count, layout=None):
    for _ in range(count):
        run.set_grads(layout)
        norm = exact_norm(run.params)
        before = zip(run.params, saved_states(run.opt), strict=True)
        predictions = [Prediction(run, param, saved, norm) for param, saved in before]
        run.opt.step()
        for prediction, saved in zip(predictions, saved_states(run.opt), strict=True):
            prediction.check(saved)
