"""Makes `fused_optim.adamw` and the like importable, as torch.optim's submodules are."""

import sys
from collections.abc import Iterable
from types import ModuleType


def mirror_torchs(package: ModuleType, our_classes: Iterable[type]) -> None:
    """A submodule that has one of the replaced classes is copied, with ours in its place."""
    ours = {kind.__name__: kind for kind in our_classes}
    for full_name, module in list(sys.modules.items()):
        parent, _, name = full_name.rpartition(".")
        if parent != "torch.optim":
            continue
        if replaced := {key: kind for key, kind in ours.items() if key in vars(module)}:
            public = {key: value for key, value in vars(module).items() if key[:2] != "__"}
            names = getattr(module, "__all__", list(replaced))
            module = ModuleType(f"{package.__name__}.{name}", module.__doc__)
            vars(module).update(public | replaced, __all__=names)
        vars(package).setdefault(name, sys.modules.setdefault(f"{package.__name__}.{name}", module))
