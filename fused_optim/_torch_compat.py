"""Every private name of torch that the package uses.

Where torch has a public way to do the same, a missing name costs speed and nothing else.
"""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

import _fused_optim

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _private(module: str, name: str, otherwise: Any = None) -> Any:
    try:
        return attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):
        return otherwise


# The step's wrapper

# The public decorator imports dynamo at once, which takes seconds.
disable_dynamo: Callable[[_Function], _Function] = _private(
    "torch._compile", "_disable_dynamo", torch.compiler.disable
)
is_profiling: Callable[[], bool] = _private("torch", "_C._autograd._profiler_enabled", lambda: True)
_global_step_pre_hooks = _private("torch.optim.optimizer", "_global_optimizer_pre_hooks", True)
_global_step_post_hooks = _private("torch.optim.optimizer", "_global_optimizer_post_hooks", True)


def is_step_observed(optimizer: Optimizer) -> object:
    """Whether a hook or the profiler needs torch's wrapper around the step."""
    try:
        return (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_step_pre_hooks
            or _global_step_post_hooks
            or is_profiling()
        )
    except AttributeError:
        return True


def hide_from_dynamo(function: _Function) -> _Function:
    """Dynamo may inline `function`, but does not compile its frame or those that it calls."""
    frames = _private("torch", "_C._dynamo.eval_frame")
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return disable_dynamo(function)
    return function


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Schedulers warn if they step before their optimizer has."""
    vars(optimizer)["_opt_called"] = True


def take_over_unscaling(optimizer: Optimizer) -> None:
    """A GradScaler then leaves `grad_scale` and `found_inf` on the optimizer for its step."""
    vars(optimizer)["_step_supports_amp_scaling"] = True


def silence_capturable_warning(optimizer: Optimizer) -> None:
    vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True


# Tracing

_jit_is_tracing = _private("torch", "_C._is_tracing") or _private(
    "torch", "jit.is_tracing", lambda: False
)
_in_func_transform = _private("torch", "_C._are_functorch_transforms_active", lambda: False)
_in_dispatch_mode = _private(
    "torch.utils._python_dispatch", "is_in_torch_dispatch_mode", lambda: True
)


def tracer() -> str | None:
    """The name of whatever is recording torch's operations. It would not see a kernel of ours."""
    if _jit_is_tracing():
        return "torch.jit.trace"
    if _in_func_transform():
        return "a transform of torch.func"
    if _in_dispatch_mode():
        proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if proxies is not None and proxies.get_proxy_mode() is not None:
            return "make_fx"
    return None


# Tensors

foreach_zero: Callable[[list[Tensor]], object] = _private(
    "torch", "_foreach_zero_", lambda tensors: [tensor.zero_() for tensor in tensors]
)
is_zero_tensor: Callable[[Tensor], bool] = _private(
    "torch", "Tensor._is_zerotensor", lambda _: False
)
no_torch_function = _private(
    "torch", "_C._disabled_torch_function_impl", torch.nn.Parameter.__torch_function__
)


def acts_as_plain_tensor(tensor: Tensor) -> bool:
    """False for a subclass that may keep its data elsewhere, or give operations another meaning."""
    kind: Any = type(tensor)
    if kind is Tensor:
        return True
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    defaults = (no_torch_function, cast(Any, Tensor.__torch_function__).__func__)
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and function in defaults


def without_storage(
    kind: type[Tensor], like: Tensor, dtype: torch.dtype, device: torch.device, nbytes: int = 0
) -> Any:
    """An instance of a subclass that has the shape and the strides of `like`, and no memory.

    Its storage reports `nbytes`, for the tools that add up memory.
    """
    return Tensor._make_wrapper_subclass(
        kind,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=dtype,
        device=device,
        storage_size=nbytes,
    )


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operator changes in place."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]


def map_tensors(kind: type[Tensor], convert: Callable[[Any], Any], nested: Any) -> Any:
    return sys.modules["torch.utils._pytree"].tree_map_only(kind, convert, nested)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values, which need not be coalesced."""
    return tensor._indices(), tensor._values()


# Autograd


backward_pass_id: Callable[[], int] = _private("torch", "_C._current_graph_task_id")


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_autograd_node() -> Any:
    """At the end of a backward pass, this is None unless a node of another pass has started it."""
    return torch._C._current_autograd_node()


# Checkpoints


def preserves_state_dtype() -> bool:
    """Whether this is inside `torch.optim.preserve_state_dtype_on_load()`, new in torch 2.16."""
    setting = _private("torch.optim._utils", "_preserve_state_dtype_on_load")
    return setting is not None and bool(setting.get())


# torch.distributed


def _finish_shard(dtensor: Any, shard: Any) -> Any:
    """For a DTensor whose shard is not simply a plain tensor in its attribute."""
    if shard is None:
        shard = dtensor.detach().to_local()
    # The result of a collective that may still be running.
    return shard.wait() if hasattr(shard, "wait") else shard


def dtensor_around(shard: Tensor, like: Any) -> Tensor:
    """A DTensor that is placed as `like` is. `from_local` would run operations on the shard."""
    spec = like._spec
    if shard.dtype != like.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=shard.dtype))
    return cast(Tensor, type(like)(shard, spec, requires_grad=False))


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def zero_owners(zero: Any) -> dict[Tensor, int]:
    """For a ZeroRedundancyOptimizer, the rank in its group that updates each parameter."""
    return dict(zero._param_to_rank)


def persistent_buffer_names(module: torch.nn.Module) -> list[str]:
    """Those of the module's own buffers that belong in its state dict."""
    names = (name for name, _ in module.named_buffers(recurse=False))
    return [name for name in names if name not in module._non_persistent_buffers_set]


# What the native module calls


def _make_current(device: int) -> int:
    previous = torch.cuda.current_device()
    torch.cuda.set_device(device)
    return previous


_fused_optim.connect(
    increment_version=_private(
        "torch", "_C._increment_version", torch.autograd.graph.increment_version
    ),
    # The pair behind torch.cuda.device. It creates no context on the device that it restores.
    exchange_device=_private("torch.cuda", "_exchange_device", _make_current),
    restore_device=_private("torch.cuda", "_maybe_exchange_device", _make_current),
    is_harmless_subclass=acts_as_plain_tensor,
    shard_attribute=sys.intern("_local_tensor"),
    spec_attribute=sys.intern("_spec"),
    mesh_attribute=sys.intern("mesh"),
    finish_shard=_finish_shard,
)


def _find_lazy_flags() -> bool:
    """See csrc/bindings/lazy_flag.h."""
    probe = torch.empty(0, dtype=torch.complex64, device="cpu")
    try:
        where = torch._C.TensorBase.__basicsize__, probe._cdata
        setters = torch._C._set_neg, torch._C._set_conj
    except AttributeError:
        return False
    return _fused_optim.find_lazy_flags(probe, *where, *setters)


reads_lazy_flags = _find_lazy_flags()
