"""The training loop that the experiments share."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.func import functional_call

from reproduce.cuda_graph import GraphedStep
from reproduce.description import Method
from reproduce.sfo import SFO


class Training:
    """One run. Runs with one seed start from the same weights and see the same minibatches."""

    def __init__(
        self, method: Method, seed: int, inputs: Tensor, labels: Tensor, autocast: bool = False
    ) -> None:
        torch.manual_seed(seed)
        self.method, self.inputs, self.labels, self.device = method, inputs, labels, inputs.device
        self.autocast = autocast
        self.model = method.model().to(self.device, method.dtype)
        step_size = {} if method.lr is None else {"lr": method.lr}
        self.optimizer = method.optimizer(self.model.parameters(), **step_size)
        capturable = inputs.is_cuda and not isinstance(self.optimizer, SFO)
        self.graphed = GraphedStep(self._step, self.device) if capturable else None
        for group in self.optimizer.param_groups:
            if self.graphed and "capturable" in group:
                group["capturable"] = True
        self.costs: list[Tensor] = []  # of each minibatch, by epoch
        self.seconds: list[float] = []

    def step(self, batch: Tensor) -> Tensor:
        return self.graphed(batch) if self.graphed else self._step(batch)

    def epoch(self, progress: Callable[[int], object]) -> None:
        start = time.perf_counter()
        if self.method.decay and self.method.lr:
            self._set_lr(self.method.lr / math.sqrt(1 + len(self.costs)))
        costs = []
        for batch in self._minibatches():
            costs.append(self.step(batch))
            progress(len(batch))
        on_host = torch.stack(costs).cpu()  # the epoch's one wait for the device
        self.seconds.append(time.perf_counter() - start)
        self.costs.append(self._whole_cost() if self.method.whole_cost else on_host)

    def state_dict(self) -> dict[str, Any]:
        return {
            "costs": torch.stack(self.costs),
            "seconds": self.seconds,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(self.device) if self.inputs.is_cuda else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.costs, self.seconds = list(state["costs"]), state["seconds"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
        if self.inputs.is_cuda:
            torch.cuda.set_rng_state(state["cuda_rng"], self.device)

    def _minibatches(self) -> Iterator[Tensor]:
        size = len(self.inputs)
        if isinstance(self.optimizer, SFO):  # It chooses among fixed minibatches, step by step.
            parts = torch.arange(size, device=self.device).tensor_split(self.optimizer.parts)
            for _ in parts:
                yield parts[self.optimizer.next_part]
        else:
            yield from torch.randperm(size).to(self.device).split(self.method.minibatch)

    @torch.no_grad()
    def _whole_cost(self) -> Tensor:
        batches = torch.arange(len(self.inputs), device=self.device).split(1000)
        sums = torch.stack([self._cost(batch) * len(batch) for batch in batches])
        return sums.sum(dim=0, keepdim=True).cpu() / len(self.inputs)

    def _set_lr(self, lr: float) -> None:
        self.optimizer.param_groups[0]["lr"] = lr
        if self.graphed:
            self.graphed.graphs.clear()

    def _cost(self, batch: Tensor) -> Tensor:
        examples = self.inputs[batch], self.labels[batch]
        if self.method.dtype == torch.float32:
            # A CUDA graph cannot be captured with autocast's cache.
            with torch.autocast(
                self.device.type, torch.bfloat16, self.autocast, cache_enabled=False
            ):
                cost: Tensor = self.model(*examples)
        else:  # Still in float32: many CPUs multiply 16-bit matrices very slowly.
            weights = {name: param.float() for name, param in self.model.named_parameters()}
            cost = functional_call(self.model, weights, examples)
        return cost

    def _step(self, batch: Tensor) -> Tensor:
        def closure() -> Any:
            self.optimizer.zero_grad()
            cost = self._cost(batch)
            cost.backward()
            return cost.detach()

        return cast(Tensor, self.optimizer.step(closure))
