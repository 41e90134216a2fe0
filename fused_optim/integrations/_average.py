"""What the frameworks do with the average of the weights, over one optimizer or several."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fused_optim._rule import params_of
from fused_optim._tensors import local
from fused_optim.optimizers.weights import OtherWeights


@contextlib.contextmanager
def averaged(optimizers: Sequence[OtherWeights], model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as blocks:
        for optimizer in optimizers:
            blocks.enter_context(optimizer.ema_weights(model))
        yield


@torch.no_grad()
def keep_average(optimizers: Sequence[OtherWeights], model: nn.Module) -> None:
    """Overwrites the model's weights and buffers with their averages, when training is over."""
    params = [param for optimizer in optimizers for param in params_of(optimizer)]
    with averaged(optimizers, model):
        # On the host, since the block already holds a second copy on the device.
        averages = {t: local(t).to("cpu", copy=True) for t in [*params, *model.buffers()]}
    for tensor, average in averages.items():
        local(tensor).copy_(average)
