"""The package's imports point one way, and torch's private names stay in one file."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "fused_optim"
# From the bottom up. A layer imports only from those below it, and from itself.
LAYERS = [
    "_torch_compat", "_tensors", "_options", "_checks", "_rule", "_submodules",
    "reference", "_distributed", "_gradients", "_state", "_slow_path", "optimizers", "_diagnostics",
    "integrations", "__main__",
]  # fmt: skip


def name_of(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


TREES = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported_by(tree):
    """Also what is imported inside a function, or only for type checkers."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                full_name = f"{node.module}.{alias.name}"
                is_ours = node.module.startswith("fused_optim")
                yield node.module if is_ours and full_name not in TREES else full_name


IMPORTS = {name: set(imported_by(tree)) & set(TREES) for name, tree in TREES.items()}


def test_imports_form_no_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(TREES)


def test_no_layer_imports_from_a_higher_one():
    def height(name):
        return LAYERS.index(name.split(".")[1] if "." in name else "_diagnostics")

    upwards = [(a, b) for a, found in IMPORTS.items() for b in found if height(b) > height(a)]
    assert upwards == []


def test_few_modules_lie_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 10


def is_private(dotted):
    parts = dotted.split(".")
    return parts[0] == "torch" and any(p.startswith("_") and not p.endswith("__") for p in parts)


def test_only_one_file_names_torchs_private_modules_and_functions():
    for name, tree in TREES.items():
        used = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        private = list(filter(is_private, [*used, *imported_by(tree)]))
        assert not private or name == "fused_optim._torch_compat", (name, private)


RENAMED = """
import torch, torch._compile
from torch.optim import optimizer as module

hidden = [(torch._C, "_increment_version"), (torch._C, "_set_neg"), (torch._C, "_is_tracing"),
          (torch._C._autograd, "_profiler_enabled"), (torch, "_foreach_zero_"),
          (torch.cuda, "_exchange_device"), (module, "_global_optimizer_pre_hooks")]
kept = [(owner, name, getattr(owner, name)) for owner, name in hidden]
for owner, name in hidden:
    delattr(owner, name)
import fused_optim
for entry in kept:  # torch itself still needs them
    setattr(*entry)

assert not fused_optim._torch_compat.reads_lazy_flags
param = torch.ones(40_000, requires_grad=True)
param.grad = torch._neg_view(torch.ones_like(param))
opt, version = fused_optim.SGD([param], lr=0.5), param._version
opt.step()
opt.zero_grad(set_to_none=False)
assert (param == 1.5).all() and param._version > version and not param.grad.any()
"""


@pytest.mark.slow
def test_renamed_private_names_cost_only_speed():
    subprocess.run([sys.executable, "-c", RENAMED], check=True)
