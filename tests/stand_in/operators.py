"""Chooses which of torch's CUDA operators run with their CPU kernels, and how."""

import ctypes
import enum
import re
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.stand_in import LIBRARIES


class Trait(enum.IntFlag):
    """What an operator does on a GPU, besides its arithmetic. As in router/route.cpp."""

    NONE = 0
    DRY_RUNS = 1  # Its host code can run without launches, and raises the real errors.
    SYNCS = 2
    SYNCS_ON_MASK = 4
    MIXES_DEVICES = 8
    RANDOM = 16
    COPIES = 32


# These launch nothing themselves, so torch's own CUDA code runs.
HOST_ONLY = re.compile(
    r"empty|empty_strided|resize_|set_|is_set_to|_local_scalar_dense|record_stream|is_pinned"
    r"|_efficientzerotensor|_to_sparse.*|_resize_output_?|_fused_sdp_choice|_nested.*"
)
# These have no kernel under the CUDA key, but reach one without the dispatcher.
COMPOSITE = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]
SPARSE = "_coalesce add.Tensor add_.Tensor add.out sub.Tensor sub_.Tensor mul.Tensor mul_.Tensor"
SPARSE += " sparse_mask"


def operator(full_name):
    name, _, overload = full_name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def traits_of(name, tags):
    if name == "copy_":
        return Trait.COPIES | Trait.MIXES_DEVICES
    if name in ("index", "_index_put_impl_"):
        return Trait.SYNCS_ON_MASK | Trait.MIXES_DEVICES
    if name.startswith(("_foreach_", "_fused_ada", "_fused_sgd", "_amp_")):
        return Trait.DRY_RUNS | Trait.MIXES_DEVICES
    traits = Trait.RANDOM if torch.Tag.nondeterministic_seeded in tags else Trait.NONE
    if torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
        return traits | Trait.SYNCS
    return traits | Trait.DRY_RUNS if torch.Tag.pointwise in tags else traits


def route_dense():
    router = ctypes.CDLL(f"{LIBRARIES}/libstand_in_router.so")
    with_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    for full_name in {name for name in with_kernel if name.startswith("aten::")} | {*COMPOSITE}:
        op = operator(full_name)
        name, overload = op._schema.name, op._schema.overload_name
        short_name = name.removeprefix("aten::")
        if not HOST_ONLY.fullmatch(short_name) and not op.is_view:
            traits = traits_of(short_name, op.tags)
            router.stand_in_route(name.encode(), overload.encode(), int(traits))


def through_copies(op):
    """A sparse tensor has no one storage to alias, so it goes to the CPU and back."""

    def kernel(*args, **kwargs):
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        device = next(tensor.device for tensor in tensors if tensor.is_cuda)
        cpu_args, cpu_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        result = op(*cpu_args, **cpu_kwargs).to(device)
        if not op._schema.is_mutable:
            return result
        out = kwargs.get("out", args[0])
        return (out if out.is_sparse else out.resize_(result.shape)).copy_(result)

    return kernel


sparse_routes = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of each kernel that is replaced.
        route_dense()
        for name in SPARSE.split():
            sparse_routes.impl(name, through_copies(operator(name)), "SparseCUDA")
    torch.cuda._sleep = lambda cycles: None
    for attention in ("flash", "mem_efficient", "cudnn"):  # These have no CPU kernel.
        getattr(torch.backends.cuda, f"enable_{attention}_sdp")(False)
