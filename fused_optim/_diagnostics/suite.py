"""The algorithms that the self-check and the benchmarks race against torch.optim."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass(frozen=True)
class Algorithm:
    class_name: str
    settings: dict[str, Any] = field(default_factory=dict)

    def build(self, module: ModuleType, params: Iterable[Any], **more: Any) -> Optimizer:
        optimizer: Optimizer = getattr(module, self.class_name)(params, **self.settings, **more)
        return optimizer

    def torch_modes(self, device: torch.device) -> dict[str, dict[str, bool]]:
        """The arguments that choose each of torch's implementations."""
        modes: dict[str, dict[str, bool]] = {"default": {}}
        if device.type == "cpu":  # on a GPU, foreach is the default
            modes["foreach"] = {"foreach": True}
        if self._torch_fuses(torch.zeros(1, device=device)):
            modes["fused"] = {"fused": True}
        return modes

    def _torch_fuses(self, probe: Tensor) -> bool:
        if "fused" not in inspect.signature(getattr(torch.optim, self.class_name)).parameters:
            return False
        probe.grad = torch.zeros_like(probe)
        try:
            self.build(torch.optim, [probe], fused=True).step()
        except RuntimeError:  # Adagrad on a GPU, in torch 2.11
            return False
        return True


ALGORITHMS = {
    "Adam": Algorithm("Adam"),
    "AdamW": Algorithm("AdamW"),
    "AMSGrad": Algorithm("Adam", {"amsgrad": True}),
    "Nesterov": Algorithm("SGD", {"momentum": 0.9, "nesterov": True}),
    "RMSprop": Algorithm("RMSprop"),
    "Adagrad": Algorithm("Adagrad"),
    "Adadelta": Algorithm("Adadelta"),
    "Adamax": Algorithm("Adamax"),
    "RAdam": Algorithm("RAdam"),
    "NAdam": Algorithm("NAdam"),
}

# Classes that torch lacks. The self-check compares them with the reference, a tensor at a time.
OUTSIDERS = {"Lamb": Algorithm("Lamb", {"lr": 0.02, "max_grad_norm": None})}
