"""The library code that is known to be a pure function of its tensors and of its module's attributes."""

import builtins
import functools
import math
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from tsfast import _compat

_PURE_BUILTINS = """
    abs all any bool dict divmod enumerate filter float int isinstance len list map max min pow range reversed round
    slice sorted str sum tuple zip
"""
_PURE_TORCH_NAMES = """
    Size Tensor autocast device enable_grad finfo get_default_dtype iinfo is_grad_enabled is_tensor no_grad
"""
_PURE_PACKAGES = ("tsfast.nn.", "tsfast.models.", "tsfast.hosts.", "tsfast.ops.", "torch.nn.modules.", "einops.")

# Their calls use state that no guard sees: cuDNN's dropout state, and a process group.
STATEFUL_MODULE_TYPES = (nn.RNNBase, nn.SyncBatchNorm)

# Attributes of a tensor or a module through which code would read or change what a replay does not reproduce.
IMPURE_ATTRIBUTE_PREFIXES = ("register_", "__")
IMPURE_ATTRIBUTES = frozenset(
    {"_base", "_version", "backward", "data_ptr", "grad", "grad_fn", "is_leaf", "record_stream", "requires_grad_"}
    | {
        "retain_grad",
        "storage",
        "storage_offset",
        "stride",
        "is_contiguous",
        "as_strided",
        "untyped_storage",
        "zero_grad",
    }
)


def get_defining_module(definition: Any) -> str:
    """A function's `__module__` may be copied from one that it wraps, but its globals are its own."""
    if isinstance(definition, FunctionType):
        return definition.__globals__.get("__name__", "")
    return getattr(definition, "__module__", None) or ""


def is_pure_library_code(definition: Any) -> bool:
    """For a function or a class."""
    return get_defining_module(definition).startswith(_PURE_PACKAGES)


@functools.cache
def _get_pure_callables() -> dict[int, Any]:
    namespaces = (nn.functional, torch.fft, torch.linalg, torch.special, torch.functional, math)
    functions = [
        value
        for namespace in namespaces
        for name, value in vars(namespace).items()
        if callable(value) and not name.startswith("_") and get_defining_module(value).startswith(("torch", "math"))
    ]
    functions += _compat.list_tensor_functions()
    functions += [getattr(builtins, name) for name in _PURE_BUILTINS.split()]
    functions += [getattr(torch, name) for name in _PURE_TORCH_NAMES.split()]
    return {id(function): function for function in functions}


def is_pure_callable(value: Any) -> bool:
    is_exception = isinstance(value, type) and issubclass(value, Exception) and value.__module__ == "builtins"
    return is_exception or isinstance(value, np.ufunc) or id(value) in _get_pure_callables()
