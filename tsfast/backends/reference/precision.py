"""Half-precision inputs are summed in fp32, under autocast too."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from tsfast._compat import is_any_autocast_enabled


def get_accumulator_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def upcast_half(x: Tensor) -> Tensor:
    return x.float() if x.dtype.itemsize < 4 else x


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives to matmuls on the device of `x`, or None if it is disabled."""
    if not is_any_autocast_enabled() and (x.is_cuda or x.is_cpu):  # a quarter of the cost of `x.device.type`
        return None
    device_type = x.device.type
    return (
        torch.get_autocast_dtype(device_type)
        if device_type != "meta" and torch.is_autocast_enabled(device_type)
        else None
    )


def use_autocast_dtype(dtype: torch.dtype | None, x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Set autocast on the device of `x` to `dtype`, or disable it for None."""
    if dtype == get_autocast_dtype(x):
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def matmul_fp32(left: Tensor, right: Tensor) -> Tensor:
    if get_autocast_dtype(left) is None:
        return upcast_half(left) @ upcast_half(right)
    with torch.autocast(left.device.type, enabled=False):
        return upcast_half(left) @ upcast_half(right)
