"""Gives a Trainer our optimizer, and moves its clipping and its gradient norm into the step."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers.training_args import OptimizerNames

from fused_optim._distributed.wrappers import innermost
from fused_optim.integrations.transformers._recipe import Recipe, sees_whole_gradients
from fused_optim.optimizers.in_backward import Handle, step_in_backward


class Stepping(Trainer):
    OVERRIDES = ("_prepare_for_training", "_clip_grad_norm", "_get_grad_norm")

    _fused_recipe: Recipe
    _backward_steps: Handle | None = None

    def create_optimizer(self, *model: Any, **named: Any) -> Optimizer:
        if self.optimizer is not None:
            return self.optimizer
        # Trainer makes a plain AdamW first, so that a subclass's groups are kept too.
        name, self.args.optim = self.args.optim, OptimizerNames.ADAMW_TORCH
        try:
            super().create_optimizer(*model, **named)
        finally:
            template, self.optimizer, self.args.optim = self.optimizer, None, name
        if not isinstance(template, torch.optim.AdamW):
            raise RuntimeError(
                f"{type(self).__name__}.create_optimizer() makes its own "
                f"{type(template).__name__}, which attach() cannot replace. Use our class there."
            )
        self.optimizer = self._fused_recipe.build(template, self.args)
        return self.optimizer

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._backward_steps is not None:
                self._backward_steps.remove()
                self._backward_steps = None

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self._fused_recipe.steps_in_backward:  # only now, since FSDP2 replaces the parameters
            self._backward_steps = step_in_backward(innermost(self.optimizer), keep_norms=True)
        return prepared

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        handle = self._backward_steps
        only_accumulates = handle is not None and not self.accelerator.sync_gradients
        with handle.paused() if handle and only_accumulates else contextlib.nullcontext():
            return super().training_step(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return None if self._takes_norm_in_step() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """Trainer calls this just before each step."""
        if not self._takes_norm_in_step():
            return super()._get_grad_norm(model, grad_norm=grad_norm)
        self.accelerator.unscale_gradients()  # as callbacks expect
        only_to_log = math.inf if self._may_log_this_step() else None
        limit = self.args.max_grad_norm
        _set_max_grad_norm(innermost(self.optimizer), limit if limit > 0 else only_to_log)
        return None

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Trainer calls this after each step."""
        if self._takes_norm_in_step():
            # Between steps the limit is only in the arguments, so checkpoints are Trainer's own.
            optimizer = innermost(self.optimizer)
            _set_max_grad_norm(optimizer, None)
            if self.control.should_log:
                overflowed = self.accelerator.optimizer_step_was_skipped
                grad_norm = math.nan if overflowed else optimizer.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _takes_norm_in_step(self) -> bool:
        return self._backward_steps is None and sees_whole_gradients(self)

    def _may_log_this_step(self) -> bool:
        step = self.state.global_step + 1
        if step in (1, self.state.max_steps) or self.args.logging_strategy == "epoch":
            return True
        return self.args.logging_strategy == "steps" and step % self.state.logging_steps == 0


def _set_max_grad_norm(optimizer: Optimizer, limit: float | None) -> None:
    for group in optimizer.param_groups:
        if limit is None and "max_grad_norm" not in optimizer.defaults:
            group.pop("max_grad_norm", None)
        else:
            group["max_grad_norm"] = limit
