"""What makes a parameter, its gradient or its state unusable."""

import torch
from torch import Tensor

import _fused_optim
from fused_optim import _torch_compat
from fused_optim._options import Group
from fused_optim._tensors import acts_as_plain_tensor, is_capturing, is_dtensor, local


class Unusable(Exception):
    """Says what is wrong with a parameter."""

    def named(
        self,
        prefix: str,
        groups: list[Group],
        group_index: int,
        index: int,
        error: type[Exception] = RuntimeError,
    ) -> Exception:
        """The error for the user, with the parameter's name."""
        names = groups[group_index].get("param_names", ())
        name = repr(names[index]) if index < len(names) else f"{index} of group {group_index}"
        return error(f"{prefix} parameter {name}: {self}")


def check_not_capturing(param: Tensor) -> None:
    if is_capturing(param.device):
        raise Unusable(
            "during CUDA graph capture its state must already be on the GPU, or every "
            "replay would start it anew. Take one step before the capture"
        )


def check_shape(tensor: object, what: str, param: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise Unusable(f"{what} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != param.shape:
        raise Unusable(
            f"{what} has shape {tuple(tensor.shape)}, but the parameter has {tuple(param.shape)}"
        )


def check_beside(tensor: Tensor, what: str, param: Tensor) -> None:
    check_shape(tensor, what, param)
    if tensor.device != param.device:
        raise Unusable(
            f"{what} is on device {tensor.device}, but the parameter is on {param.device}"
        )
    if is_dtensor(tensor) != is_dtensor(param):
        raise Unusable(f"only one of {what} and the parameter is a DTensor")


def check_memory(tensor: Tensor, what: str, written: bool = True) -> None:
    tensor = local(tensor)
    if tensor.layout != torch.strided:
        return
    is_plain = acts_as_plain_tensor(tensor)
    if is_plain and (tensor.is_cpu or tensor.is_cuda) and _fused_optim.lines_up(tensor, tensor):
        return
    if tensor.numel() == 0 or _torch_compat.is_zero_tensor(tensor):
        return
    if is_plain and tensor.untyped_storage().nbytes() == 0:
        raise Unusable(f"the storage of {what} has been freed")
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    if written and any(size > 1 and stride == 0 for size, stride in dimensions):
        raise Unusable(f"several elements of {what} share one memory location")


def check_dtype(tensor: Tensor, what: str, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise Unusable(f"{what} has dtype {tensor.dtype}, but the parameter needs {dtype}")
