"""Callbacks for Lightning."""

import contextlib
import copy
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor

import _fused_optim
from fused_optim._distributed.wrappers import innermost
from fused_optim.integrations._average import averaged, keep_average
from fused_optim.optimizers.in_backward import Handle, step_in_backward
from fused_optim.optimizers.weights import OtherWeights

__all__ = ["EMA", "StepInBackward"]

DEFAULT_DECAY = 0.999
LIVE_WEIGHTS = "current_model_state"  # the key that Lightning's WeightAveraging uses


class EMA(Callback):
    """Lightning's EMAWeightAveraging, with the average kept inside the optimizer's step.

    Validation and a checkpoint's `state_dict` use the average, and a resume uses the live weights.
    After `fit` the model holds the average. Without a `decay`, it is the optimizer's `ema_decay`,
    or else 0.999.

    >>> trainer = lightning.Trainer(callbacks=[EMA(0.999)])
    """

    def __init__(self, decay: float | None = None, use_buffers: bool = True) -> None:
        _fused_optim.check_options({"ema_decay": decay})
        self.decay, self.use_buffers = decay, use_buffers
        self._optimizers: list[OtherWeights] = []  # only while the model holds the live weights
        self._validation = contextlib.ExitStack()
        self._live_weights: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go(trainer)  # of a fit that was interrupted
        if stage != "fit":
            return
        self._live_weights = None
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            raise RuntimeError(
                "EMA cannot put two sets of weights into the checkpoints of "
                f"{type(trainer.strategy).__name__}. Use one device or DDP."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizers = [innermost(optimizer) for optimizer in trainer.optimizers]
        if not optimizers or not all(isinstance(one, OtherWeights) for one in optimizers):
            raise TypeError(
                "EMA needs configure_optimizers() to return fused_optim's optimizers, not "
                f"{[type(one) for one in optimizers]}. For others, use EMAWeightAveraging."
            )
        self._optimizers = optimizers
        self._set_decay()
        if self.use_buffers:
            optimizers[0].average_buffers(pl_module)

        # No callback hears of a checkpoint that holds only weights, so the strategy has to help.
        def averaged_state_dict() -> dict[str, Any]:
            with averaged(optimizers, pl_module):
                return copy.deepcopy(_state_dict(trainer))

        vars(trainer.strategy)["lightning_module_state_dict"] = averaged_state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_decay()  # again, since a checkpoint has replaced the groups

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation.enter_context(averaged(self._optimizers, pl_module))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Kept, so that a checkpoint written after fit() resumes exactly too.
        self._live_weights = apply_to_collection(
            _state_dict(trainer), Tensor, lambda tensor: tensor.to("cpu", copy=True)
        )
        keep_average(self._optimizers, pl_module)
        self._let_go(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._optimizers:  # no epoch was left to train
            self.on_train_end(trainer, pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._validation.close()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._optimizers:
            checkpoint[LIVE_WEIGHTS] = _state_dict(trainer)
        elif self._live_weights is not None:
            checkpoint[LIVE_WEIGHTS] = self._live_weights

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._live_weights = None
        if trainer.state.fn == "fit" and LIVE_WEIGHTS in checkpoint:
            live = {"state_dict": checkpoint[LIVE_WEIGHTS]}
            trainer.strategy.load_model_state_dict(live, strict=pl_module.strict_loading)

    def _set_decay(self) -> None:
        for optimizer in self._optimizers:
            for group in (optimizer.defaults, *optimizer.param_groups):
                if self.decay is not None:
                    group["ema_decay"] = self.decay
                else:
                    group.setdefault("ema_decay", DEFAULT_DECAY)

    def _let_go(self, trainer: Trainer) -> None:
        self._optimizers = []
        vars(trainer.strategy).pop("lightning_module_state_dict", None)


def _state_dict(trainer: Trainer) -> dict[str, Any]:
    """Of the weights that the model holds now."""
    return type(trainer.strategy).lightning_module_state_dict(trainer.strategy)


class StepInBackward(Callback):
    """`step_in_backward` under automatic optimization, with `accumulate_grad_batches`.

    >>> trainer = lightning.Trainer(callbacks=[StepInBackward()], accumulate_grad_batches=4)
    """

    def __init__(self) -> None:
        self._handle = Handle()
        self._pause = contextlib.ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        if trainer.gradient_clip_val or has_scaler or not pl_module.automatic_optimization:
            raise ValueError(
                "StepInBackward updates a layer before all gradients are known. It needs automatic "
                'optimization, no gradient_clip_val, and "bf16-mixed" in place of "16-mixed".'
            )
        self._handle = step_in_backward(trainer.optimizers[0])

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if trainer.fit_loop._should_accumulate():
            self._pause.enter_context(self._handle.paused())

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause.close()
        self._handle.remove()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)
