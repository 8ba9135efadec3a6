"""Argument checks. Each error names the argument and what was expected."""

import operator

import torch
from torch import Tensor

from tsfast._compat import is_tracing, is_transformed

_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def require_positive(name: str, value: float) -> None:
    if not value > 0:
        raise ValueError(f"{name} must be above 0, got {value!r}")


def require_window(name: str, window: int) -> int:
    if not hasattr(window, "__index__"):
        raise TypeError(f"{name} must be an integer window of at least 1, got {window!r}")
    if window < 1:
        raise ValueError(f"{name} must be a window of at least 1, got {window!r}")
    return window if isinstance(window, int) else operator.index(window)


def require_count(count: int, length: int) -> None:
    if not is_tracing() and not 1 <= count <= length:
        raise ValueError(f"count must be between 1 and the length {length}, got {count}")


def _has_empty_axis(x: Tensor, axes: str) -> bool:
    """Whether any axis has size 0, other than a leading batch axis B."""
    return x.numel() == 0 and any(size == 0 for size in x.shape[axes.startswith("B") :])


def require_floats(name: str, x: Tensor, axes: str) -> None:
    """`axes` has one letter for each axis. Only the batch axis B may be empty."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor of shape [{', '.join(axes)}], got {type(x).__name__}")
    if x.dim() != len(axes) or _has_empty_axis(x, axes):
        raise ValueError(f"{name} must have a non-empty shape [{', '.join(axes)}], got {list(x.shape)}")
    if x.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must have dtype float32, float16, bfloat16 or float64, got {x.dtype}")


def require_device(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if x.device != other.device:
        raise ValueError(f"{name} must be on the same device as {other_name} ({other.device}), got {x.device}")


def require_shape(name: str, x: Tensor, axes: str, sizes: tuple[int | None, ...]) -> None:
    """An entry of None in `sizes` accepts any size. Only the batch axis B may be empty."""
    matches = x.dim() == len(sizes) and all(size is None or x.shape[axis] == size for axis, size in enumerate(sizes))
    if not matches or _has_empty_axis(x, axes):
        expected = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True))
        raise ValueError(f"{name} must have shape [{expected}], got {list(x.shape)}")


def is_readable(index: Tensor) -> bool:
    """Whether reading `index` needs no device synchronisation. Otherwise the kernels must bound the indices."""
    return index.is_cpu and not is_tracing() and not is_transformed()


def require_indices(name: str, index: Tensor, bound: int | None = None) -> None:
    if index.dtype != torch.int64:
        raise TypeError(f"{name} must have dtype int64, got {index.dtype}")
    if bound is None or not is_readable(index) or index.numel() == 0:
        return
    if not 0 <= index.min() <= index.max() < bound:
        raise IndexError(f"{name} must lie in [0, {bound}), got {int(index.min())} to {int(index.max())}")


def check_lengths(name: str, lengths: Tensor, x: Tensor) -> Tensor:
    """Check `lengths` [B], the number of valid steps in each sample of `x` [B,L,...], and return it as int64.

    Its values are checked against [1, L] only where reading them needs no synchronisation.
    """
    if not isinstance(lengths, Tensor):
        raise TypeError(f"{name} must be an integer tensor of shape [B], got {type(lengths).__name__}")
    if lengths.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name} must have an integer dtype, got {lengths.dtype}")
    require_shape(name, lengths, "B", (x.shape[0],))
    require_device(name, lengths, "the input", x)
    if is_readable(lengths) and lengths.numel() > 0:
        minimum, maximum = map(int, torch.aminmax(lengths))
        if minimum < 1 or maximum > x.shape[1]:
            raise ValueError(f"{name} must lie in [1, {x.shape[1]}], got {minimum} to {maximum}")
    return lengths if lengths.dtype == torch.int64 else lengths.long()


def get_padding_mask(lengths: Tensor, length: int) -> Tensor:
    """A boolean mask [B,`length`] that is true at the steps from `lengths` [B] onwards."""
    return torch.arange(length, device=lengths.device) >= lengths.unsqueeze(1)


def _has_same_metadata(x: object, other: Tensor) -> bool:
    """Compare shape, dtype and device. False under `torch.compile`, to avoid a guard on the lengths being equal."""
    if not isinstance(x, Tensor) or torch.compiler.is_compiling():
        return False
    return x.shape == other.shape and x.dtype == other.dtype and x.device == other.device


def check_heads(queries: Tensor, keys: Tensor, values: Tensor | None = None) -> list[Tensor]:
    """Check [B,L,H,E], [B,S,H,E] and [B,S,H,D]. Under autocast, differing dtypes are promoted to a common one."""
    require_floats("queries", queries, "BLHE")
    if _has_same_metadata(keys, queries) and _has_same_metadata(values, queries):
        return [queries, keys, values]  # type: ignore[list-item]
    require_floats("keys", keys, "BSHE")
    batch, _, heads, head_dim = queries.shape
    require_shape("keys", keys, "BSHE", (batch, None, heads, head_dim))
    others = {"keys": keys}
    if values is not None:
        require_floats("values", values, "BSHD")
        require_shape("values", values, "BSHD", (batch, keys.shape[1], heads, None))
        others["values"] = values
    dtype = queries.dtype
    for name, x in others.items():
        require_device(name, x, "queries", queries)
        if x.dtype != queries.dtype:
            if not torch.is_autocast_enabled(x.device.type):
                raise TypeError(f"{name} must have the same dtype as queries ({queries.dtype}), got {x.dtype}")
            dtype = torch.promote_types(dtype, x.dtype)
    return [x if x.dtype == dtype else x.to(dtype) for x in (queries, *others.values())]


def require_square(queries: Tensor, keys: Tensor) -> None:
    if queries.shape[1] != keys.shape[1]:
        raise ValueError(
            f"causal attention needs keys as long as queries (L={queries.shape[1]}), got S={keys.shape[1]}"
        )
