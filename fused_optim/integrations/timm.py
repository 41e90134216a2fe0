"""Adds fused_optim's optimizers to timm's registry."""

import dataclasses
import inspect

from timm.optim._optim_factory import OptimInfo, default_registry

from fused_optim import optimizers


def register() -> None:
    """Makes "fused_optim.AdamW" and the like names for `create_optimizer_v2` and `--opt`.

    >>> register()
    >>> opt = timm.optim.create_optimizer_v2(model, "fused_optim.AdamW", layer_decay=0.75)
    """
    known = default_registry.list_optimizers()
    for name in optimizers.__all__:
        kind = getattr(optimizers, name)
        accepted = inspect.signature(kind).parameters
        full_name = f"fused_optim.{name}".lower()
        if "weight_decay" not in accepted or full_name in known:  # timm always passes a decay
            continue
        info = OptimInfo(
            full_name,
            kind,
            f"{name} as a single-pass kernel",
            has_eps="eps" in accepted,
            has_momentum="momentum" in accepted,
            has_betas="betas" in accepted,
        )
        # Where timm has the class that ours replaces, it has its own defaults, such as Nesterov.
        if name.lower() in known:
            twin = default_registry.get_optimizer_info(name)
            if isinstance(twin.opt_class, type) and issubclass(kind, twin.opt_class):
                info = dataclasses.replace(info, defaults=twin.defaults)
        default_registry.register(info)
        # The factory looks up only what follows the last underscore.
        default_registry.register_alias(full_name.rpartition("_")[2], full_name)
