"""Settings as plain values, by which stored results are recognised."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

LABELS = ("name", "tuned")  # They change nothing in a run.


def plain(value: Any) -> Any:
    """`value` as JSON holds it. Functions go by name, and tensors by a digest of their content."""
    if isinstance(value, partial):
        return {"call": plain(value.func), "args": plain(value.args), **plain(value.keywords)}
    if callable(value):
        return f"{value.__module__.partition('.')[0]}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return plain({key: item for key, item in vars(value).items() if key not in LABELS})
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, Tensor):
        content = hashlib.sha256(value.contiguous().numpy().data).hexdigest()
        return [list(value.shape), plain(value.dtype), content]
    return str(value) if isinstance(value, torch.dtype) else value


@cache
def layers(model: Callable[[], nn.Module]) -> str:
    """So that a model whose layers have been edited is another model."""
    with torch.device("meta"):
        return repr(model())


def digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(plain(settings), sort_keys=True).encode()).hexdigest()[:16]
