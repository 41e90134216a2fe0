"""Builds our optimizer from a Trainer's arguments and parameter groups."""

import ast
import inspect
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from fused_optim._options import Group
from fused_optim.optimizers.base import FusedOptimizer

# Trainer uses or logs these itself, so they have one place.
IN_ARGUMENTS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
# The parts of an `optim` name that say whose code runs, and not which algorithm.
IMPLEMENTATIONS = {"torch", "fused", "bnb", "paged", "32bit", "8bit", "4bit"}


def sees_whole_gradients(trainer: Trainer) -> bool:
    """DeepSpeed and FSDP1 give the optimizer flat shares, and clip these themselves."""
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    return not (trainer.is_deepspeed_enabled or is_fsdp1)


@dataclass
class Recipe:
    optimizer_class: type[Optimizer]
    options: dict[str, Any]
    steps_in_backward: bool

    def check(self, trainer: Trainer) -> None:
        kind = self.optimizer_class
        if not (isinstance(kind, type) and issubclass(kind, FusedOptimizer)):
            raise TypeError(f"attach() needs a class that has fused_optim's kernels, not {kind}")
        given = (trainer.optimizer, trainer.lr_scheduler, trainer.optimizer_cls_and_kwargs)
        if any(value is not None for value in given):
            raise ValueError(
                "This Trainer has an optimizer already. Call attach() before train(), and leave "
                "out `optimizers` and `optimizer_cls_and_kwargs`."
            )
        for name in sorted(self.options.keys() & IN_ARGUMENTS):
            raise TypeError(f"attach() reads {name} from TrainingArguments({IN_ARGUMENTS[name]}=)")
        algorithm = _words_of_optim(trainer.args) - IMPLEMENTATIONS
        if algorithm != {"adamw"} and not all(word in kind.__name__.lower() for word in algorithm):
            raise ValueError(
                f"TrainingArguments(optim=) names another algorithm than {kind.__name__}. "
                "Pass attach() the class that you want, and leave `optim` out."
            )
        self._check_wrappers(trainer)
        if self.steps_in_backward and (trainer.args.max_grad_norm > 0 or trainer.args.fp16):
            raise ValueError(
                "step_in_backward updates a layer before all gradients are known, so it can "
                "neither clip nor skip a step. Set max_grad_norm=0, and use bf16 in place of fp16."
            )

    def _check_wrappers(self, trainer: Trainer) -> None:
        if sees_whole_gradients(trainer):
            return
        if trainer.is_deepspeed_enabled:
            _check_deepspeed_keeps_ours(trainer.accelerator.state.deepspeed_plugin.deepspeed_config)
        asked = {"step_in_backward": self.steps_in_backward, **self.options}
        for name in ("ema_decay", "skip_nonfinite", "step_in_backward"):
            if asked.get(name):
                raise ValueError(
                    f"{name} needs the model's own parameters, and DeepSpeed and FSDP1 give the "
                    "optimizer flat shares of them. Use FSDP2, or leave it out."
                )

    def build(self, template: Optimizer, args: TrainingArguments) -> Optimizer:
        """`template` is the AdamW that Trainer would have trained with."""
        groups = [_own_settings(group, template.defaults) for group in template.param_groups]
        return self.optimizer_class(groups, **self._settings(template.defaults, args))

    def _settings(self, adams: dict[str, Any], args: TrainingArguments) -> dict[str, Any]:
        accepted = inspect.signature(self.optimizer_class).parameters
        settings = {"lr": adams["lr"]}
        # Outside Adam's family, eps means something else.
        if "betas" in accepted:
            settings |= {name: adams[name] for name in ("betas", "eps") if name in accepted}
        if "max_grad_norm" in accepted:  # Lamb would clip by a default of its own
            settings["max_grad_norm"] = None
        if "relative_step" in accepted:  # as Trainer sets up Adafactor, to follow its schedule
            settings |= {"relative_step": False, "scale_parameter": False}
        if _words_of_optim(args) & {"8bit", "4bit"}:
            settings["state_dtype"] = "int8"
        return settings | _parsed(args.optim_args or "") | self.options


def _check_deepspeed_keeps_ours(config: dict[str, Any]) -> None:
    offload = config.get("zero_optimization", {}).get("offload_optimizer", {})
    forces_its_own = config.get("zero_force_ds_cpu_optimizer", True)
    if "optimizer" in config or (offload.get("device", "none") != "none" and forces_its_own):
        raise ValueError(
            'DeepSpeed would use an optimizer of its own. In its config, leave out "optimizer", '
            'and set "zero_force_ds_cpu_optimizer" to false.'
        )


def _words_of_optim(args: TrainingArguments) -> set[str]:
    return set(getattr(args.optim, "value", args.optim).split("_"))


def _own_settings(group: Group, defaults: dict[str, Any]) -> Group:
    """The weight decay, and whatever else a subclass has set for this group alone."""
    return {
        name: value
        for name, value in group.items()
        if name == "weight_decay" or name not in defaults or value != defaults[name]
    }


def _parsed(optim_args: str) -> dict[str, Any]:
    """From "momentum=0.9, nesterov=true"."""

    def value_of(text: str) -> Any:
        try:
            return ast.literal_eval(text.capitalize())
        except (ValueError, SyntaxError):
            return text

    pairs = (pair.split("=") for pair in optim_args.replace(" ", "").split(",") if pair)
    return {name: value_of(text) for name, text in pairs}
