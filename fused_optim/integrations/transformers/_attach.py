"""`attach`, which puts our mixins in front of a Trainer's own class."""

from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from fused_optim.optimizers import AdamW

if TYPE_CHECKING:
    from transformers import Trainer


def attach(
    trainer: "Trainer",
    optimizer_class: type[Optimizer] = AdamW,
    *,
    step_in_backward: bool = False,
    **options: Any,
) -> None:
    """Makes a Trainer, or any subclass of it, train with one of fused_optim's optimizers.

    The settings come from `trainer.args`, and `options` go to the optimizer's constructor. Clipping
    moves into the step. With `ema_decay`, Trainer evaluates and exports the average.

    >>> attach(trainer, state_dtype="int8", ema_decay=0.999)
    """
    # Not at the top, since these import transformers.
    from transformers import Trainer

    from fused_optim.integrations.transformers._averaging import Averaging
    from fused_optim.integrations.transformers._recipe import Recipe
    from fused_optim.integrations.transformers._stepping import Stepping

    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach() needs a transformers.Trainer, not {type(trainer).__name__}")
    # An override that Trainer never calls would clip twice, or save the wrong weights.
    for name in (*Stepping.OVERRIDES, *Averaging.OVERRIDES):
        if not hasattr(Trainer, name):
            raise RuntimeError(
                f"attach() needs Trainer.{name}, which this version of transformers lacks. "
                "Install transformers 5.27, or pass Trainer an optimizer as `optimizers=`."
            )
    recipe = Recipe(optimizer_class, options, step_in_backward)
    recipe.check(trainer)
    if not isinstance(trainer, Stepping):
        own = type(trainer)
        # Under its own name, which goes into model cards.
        namespace = {"__module__": own.__module__}
        trainer.__class__ = type(own.__name__, (Averaging, Stepping, own), namespace)
    vars(trainer)["_fused_recipe"] = recipe
