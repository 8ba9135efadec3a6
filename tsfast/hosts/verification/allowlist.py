"""The library functions and constants that a host's code may use, because a probe cannot miss their effect.

A sum or a transpose changes random data as it changes any other. A clamp, a cast to half precision, a `print` or a
constant such as 512 may have no effect in a probe, so none of them is allowed.
"""

import math
import sys
from types import FunctionType, ModuleType
from typing import Any

MAX_CONSTANT = 4  # on every axis, some probe has a larger size

_BUILTINS = "bool enumerate float getattr hasattr int isinstance len list max min range reversed sum super tuple zip"
_COUNTS = "astype ceil floor inf int32 int64 item log log1p sqrt tolist"
_LAYOUT = """
    T append cat chunk clone concat contiguous dim expand expand_as flatten mT movedim narrow ndim pad permute rearrange
    repeat repeat_interleave reshape reshape_as shape size split squeeze stack swapaxes tile transpose unbind unflatten
    unsqueeze view view_as
"""
_CONVERSION = "cuda detach device dtype float32 is_available long no_grad to type type_as"
_CREATION = "arange full full_like new_full new_ones new_zeros ones ones_like randint tril triu zeros zeros_like"
_INDEXING = "gather index_select indices masked_fill masked_fill_ roll scatter scatter_ take_along_dim topk values"
_ARITHMETIC = "Softmax add amax bmm conj cumsum div einsum fft irfft matmul mean mul softmax sub rfft"
ALLOWED_NAMES = frozenset(
    " ".join((_BUILTINS, _COUNTS, _LAYOUT, _CONVERSION, _CREATION, _INDEXING, _ARITHMETIC)).split()
)

_LIBRARIES = {"torch", "numpy", "einops", "transformers", "tsfast", *sys.stdlib_module_names}


def is_small_number(number: complex, max_constant: int = MAX_CONSTANT) -> bool:
    """True for axes, offsets, halves and infinities, and false for thresholds and epsilons."""
    return abs(number) in (0.5, math.inf) or (abs(number) <= max_constant and abs(number) % 1 == 0)


def get_defining_module(value: Any) -> str:
    """The name of the module that defines `value`. `functools.wraps` overwrites a function's `__module__`."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "")
    return getattr(value, "__module__", None) or "builtins"


def is_library_code(value: Any) -> bool:
    module_name = get_defining_module(value)
    return module_name.partition(".")[0] in _LIBRARIES and not module_name.startswith("transformers.models.")


def is_host_code(value: Any) -> bool:
    """True for the functions and classes that the audit traces into. Those of libraries are checked by name."""
    return isinstance(value, FunctionType | type) and not is_library_code(value)
