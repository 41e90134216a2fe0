"""`python -m fused_optim`: trains a small model with each optimizer, beside torch.optim's."""

import argparse
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import fused_optim
from fused_optim import reference
from fused_optim._diagnostics.environment import describe
from fused_optim._diagnostics.suite import ALGORITHMS, OUTSIDERS, Algorithm

STEPS = 60
TOLERANCE = 1e-5  # for weights of about 0.1, in float32


@dataclass
class Outcome:
    first_loss: float
    last_loss: float
    difference: float
    speed_up: str

    @property
    def passed(self) -> bool:
        return self.difference <= TOLERANCE and self.last_loss < self.first_loss


class Reference(Optimizer):
    """The NumPy rule, for a class that torch lacks."""

    def __init__(self, params: list[Tensor], algorithm: Algorithm) -> None:
        super().__init__(params, {})
        self.rule, self.settings = (
            getattr(reference, algorithm.class_name.lower()),
            algorithm.settings,
        )

    def step(self, closure: Any = None) -> Any:
        for param in self.param_groups[0]["params"]:
            weights, grad = (tensor.cpu().double().numpy() for tensor in (param, param.grad))
            param.copy_(
                torch.from_numpy(self.rule(weights, grad, self.state[param], **self.settings))
            )


def timed_step(optimizer: Optimizer, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    optimizer.step()
    wait()
    return time.perf_counter() - start


def train(algorithm: Algorithm, device: torch.device) -> Outcome:
    """Torch's optimizers get our model's gradients, so a difference is the update's alone."""
    torch.manual_seed(0)
    inputs = torch.randn(256, 64, device=device)
    labels = (inputs @ torch.randn(64, 10, device=device)).argmax(dim=1)
    model = nn.Sequential(
        nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    ).to(device)
    params = list(model.parameters())

    is_outsider = algorithm in OUTSIDERS.values()
    modes = {"default": {}} if is_outsider else algorithm.torch_modes(device)
    copies: dict[str, list[Tensor]] = {mode: [p.detach().clone() for p in params] for mode in modes}
    racers = {
        mode: Reference(copies[mode], algorithm)
        if is_outsider
        else algorithm.build(torch.optim, copies[mode], **modes[mode])
        for mode in modes
    }
    racers["ours"] = algorithm.build(fused_optim, params)
    seconds: dict[str, list[float]] = {name: [] for name in racers}

    losses = []
    for _ in range(STEPS):
        racers["ours"].zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        losses.append(loss.item())
        for copy in copies.values():
            for theirs, grad in zip(copy, (p.grad for p in params), strict=True):
                # Torch's foreach Nesterov step writes to the gradient.
                theirs.grad = None if grad is None else grad.clone()
        for name, optimizer in racers.items():
            seconds[name].append(timed_step(optimizer, device))

    flat = nn.utils.parameters_to_vector
    difference = (flat(params) - flat(copies["default"])).abs().max().item()
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    fastest = min(modes, key=medians.__getitem__)
    speed_up = f"{medians[fastest] / medians['ours']:.1f}x ({fastest})"
    return Outcome(losses[0], losses[-1], difference, "not in torch" if is_outsider else speed_up)


def check(device: torch.device) -> bool:
    print(f"\nOn {device!s:12}Loss             Difference   Speed-up over torch's fastest mode")
    passed = True
    for name, algorithm in (ALGORITHMS | OUTSIDERS).items():
        try:
            outcome = train(algorithm, device)
        except RuntimeError as error:
            print(f"FAIL {name:9} {error}")
            return False
        passed &= outcome.passed
        print(
            f"{'ok' if outcome.passed else 'FAIL':4} {name:9} "
            f"{outcome.first_loss:.3f} to {outcome.last_loss:.3f}   {outcome.difference:<12.1e} "
            f"{outcome.speed_up}"
        )
    return passed


def main() -> int:
    argparse.ArgumentParser("python -m fused_optim", description=__doc__).parse_args()
    for name, value in describe().items():
        print(f"{name + ':':17}{value}")
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]
    passed = [check(device) for device in devices]
    print("\nAll agree with torch.optim." if all(passed) else "\nThe self-check FAILED.")
    return 0 if all(passed) else 1
