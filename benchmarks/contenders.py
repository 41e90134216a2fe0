"""What is raced: each library's ways to take a step, and the plainest pass over memory."""

from collections.abc import Callable
from typing import Any

import torch

import fused_optim
from fused_optim._diagnostics.suite import Algorithm

Call = Callable[[], object]

OURS, DEFAULT, LIMIT, COMPILED = "ours", "default", "limit", "compiled"
PLAIN = "plain"  # our own step on ordinary tensors of the same shapes


def optimizers(algorithm: Algorithm, params: list[Any], apart: bool = False) -> dict[str, Any]:
    """All work on the same weights and gradients, so that none has better-placed memory.

    With `apart`, each parameter is a group.
    """

    def grouped(params: list[Any]) -> list[Any]:
        return [{"params": [param]} for param in params] if apart else params

    rivals = {
        name: algorithm.build(torch.optim, grouped(for_torch(algorithm, params, name)), **mode)
        for name, mode in algorithm.torch_modes(params[0].device).items()
        if not (name == "fused" and params[0].is_complex())
    }
    return {OURS: algorithm.build(fused_optim, grouped(params)), **rivals}


def for_torch(algorithm: Algorithm, params: list[Any], mode: str) -> list[Any]:
    """Torch's foreach Nesterov step writes to the gradients, so it gets its own."""
    if not algorithm.settings.get("nesterov") or mode == "fused":
        return params
    aliases = [torch.nn.Parameter(param.detach()) for param in params]
    for alias, param in zip(aliases, params, strict=True):
        alias.grad = param.grad.clone()
    return aliases


def steps(algorithm: Algorithm, params: list[Any], **options: Any) -> dict[str, Call]:
    return {name: opt.step for name, opt in optimizers(algorithm, params, **options).items()}


def compiled_step(algorithm: Algorithm, params: list[Any]) -> Call:
    torch.compiler.reset()
    optimizer = algorithm.build(torch.optim, for_torch(algorithm, params, "foreach"), foreach=True)
    return torch.compile(lambda: optimizer.step())


def bytes_moved(step: Any) -> int:
    """The least for one step: the gradient is read, and the rest is read and written."""
    optimizer = step.__self__
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = [value for p in params for key, value in optimizer.state[p].items() if key != "step"]
    return 3 * sum(param.nbytes for param in params) + 2 * sum(value.nbytes for value in state)


def memory_limit(params: list[Any]) -> tuple[Call, int]:
    """The plainest pass over arrays of the weights' size, and the bytes that it moves."""
    size = sum(param.nbytes for param in params) // 4
    a, b = (torch.rand(size, device=params[0].device) for _ in range(2))
    if a.is_cuda:
        return lambda: a.copy_(b), 2 * a.nbytes
    return lambda: a.add_(b), 3 * a.nbytes
