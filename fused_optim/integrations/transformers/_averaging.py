"""Makes a Trainer evaluate and export the average of the weights, and resume from the live ones.

A checkpoint's model files hold the average, which is what was scored. The live weights are in a
folder inside it, in the same format.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import save_fsdp_model
from torch import nn
from transformers import Trainer
from transformers.distributed.fsdp import get_fsdp_ckpt_kwargs
from transformers.trainer import FSDP_MODEL_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fused_optim._distributed.wrappers import innermost
from fused_optim._options import is_changed
from fused_optim.integrations._average import keep_average
from fused_optim.optimizers.weights import OtherWeights

LIVE_WEIGHTS = "live_weights"


class Averaging(Trainer):
    OVERRIDES = ("_finalize_training", "_save_optimizer_and_scheduler", "_load_from_checkpoint")

    model: nn.Module
    # The optimizer, for as long as the model holds live weights of which it has an average.
    _averager: OtherWeights | None = None

    def create_optimizer(self, *model: Any, **named: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*model, **named)
        if is_new and _has_average(optimizer):
            innermost(optimizer).average_buffers(self.model)
        return optimizer

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        # Only now, since a checkpoint can switch the average on.
        self._averager = innermost(self.optimizer) if _has_average(self.optimizer) else None
        return prepared

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._averager is not None:
            keep_average([self._averager], self.model)
            self._averager = None
        return super()._finalize_training(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():
            return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._averaged():
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        live = Path(output_dir, LIVE_WEIGHTS)
        if self.args.should_save and live.exists():  # an earlier run's, which a resume would take
            shutil.rmtree(live)
        if self._averager is None:
            return
        if not self.is_fsdp_enabled:
            return super().save_model(str(live), _internal_call=True)
        # FSDP's own files have just been written, with the live weights.
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            live.mkdir()
            for path in list(live.parent.glob(f"{FSDP_MODEL_NAME}*")):
                path.rename(live / path.name)
        self.accelerator.wait_for_everyone()
        with self._averaged():
            plugin, options = self.accelerator.state.fsdp_plugin, get_fsdp_ckpt_kwargs()
            save_fsdp_model(plugin, self.accelerator, self.model, output_dir, **options)

    def _tune_save_checkpoint(self, checkpoint_dir: str) -> None:
        """Ray Tune's checkpoints are written apart from all others."""
        super()._tune_save_checkpoint(checkpoint_dir)
        if self._averager is not None:
            folder = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            super().save_model(str(Path(checkpoint_dir, folder, LIVE_WEIGHTS)), _internal_call=True)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        live = Path(resume_from_checkpoint, LIVE_WEIGHTS)
        folder = str(live) if live.is_dir() else resume_from_checkpoint
        super()._load_from_checkpoint(folder, *args, **kwargs)

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        averager, self._averager = self._averager, None  # so that nested calls copy nothing
        try:
            with averager.ema_weights(self.model) if averager else contextlib.nullcontext():
                yield
        finally:
            self._averager = averager


def _has_average(optimizer: Any) -> bool:
    return any(is_changed(group, "ema_decay") for group in optimizer.param_groups)
