"""Run a computation a few samples at a time, so that its temporaries stay small and in cache."""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsfast import _compat
from tsfast.backends.pytorch import thresholds

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = None if _MADV_HUGEPAGE is None else ctypes.CDLL(None)


def is_eager_on_cpu(x: Tensor) -> bool:
    return not _compat.is_tracing() and x.is_cpu and type(x) is Tensor


def is_compiling_for_cpu(x: Tensor) -> bool:
    """Under `torch.compile`, whose graphs are not stored, unlike those of `torch.export`."""
    return torch.compiler.is_compiling() and x.is_cpu and not _compat.is_exporting()


def get_chunk_size(x: Tensor) -> int:
    """The elements in a slice. On a CPU it grows with the threads, so that each has enough to do between two calls."""
    if not x.is_cpu:
        return thresholds.ACCELERATOR_CHUNK
    return min(thresholds.THREAD_CHUNK * torch.get_num_threads(), thresholds.MAX_CHUNK)


def get_sample_size(x: Tensor) -> int:
    return x.shape[1:].numel()


def prefetch(x: Tensor) -> Tensor:
    """Read a slice in order. That brings it into a CPU's cache several times faster than a strided reader would."""
    if x.is_cpu and x.numel() >= thresholds.MIN_PREFETCH:
        x.sum()
    return x


def allocate_result(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor, on huge pages where Linux has them: faulting in 4 KB pages costs several times the write."""
    tensor = like.new_empty(shape, dtype=dtype)
    if type(tensor) is Tensor and tensor.nbytes >= 8 * _HUGE_PAGE and tensor.is_cpu and _libc is not None:
        offset = -tensor.data_ptr() % _HUGE_PAGE
        byte_count = (tensor.nbytes - offset) // _HUGE_PAGE * _HUGE_PAGE
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + offset), ctypes.c_size_t(byte_count), _MADV_HUGEPAGE)
    return tensor


@functools.cache
def _raise_malloc_trim_threshold() -> None:
    """glibc returns free memory to the system once there is twice as much as the largest block, up to 32 MB, that it
    has seen freed. Until then, every slice would fault its pages in anew. This block is never touched."""
    np.empty(31 << 20, np.uint8)


def _as_fresh_tensor(chunk: Tensor) -> Tensor:
    """Laid out like a fresh tensor, and no view as far as autograd knows, so that callers may change it in place."""
    chunk = chunk.clone(memory_format=torch.contiguous_format) if chunk.storage_offset() else chunk.contiguous()
    return chunk.detach() if _compat.is_view(chunk) else chunk


class Lanes(NamedTuple):
    """An axis besides the batch whose entries are independent, such as heads: its index in each input and result."""

    inputs: tuple[int | None, ...]  # None for an input that lacks it
    results: tuple[int, ...] = ()
    least: int = 2  # the fewest entries worth taking together


def _split_evenly(size: int, max_size: int) -> list[slice]:
    step = -(-size // -(-size // max_size))  # even, so that the last one is not tiny
    return [slice(start, start + step) for start in range(0, size, step)]


def _get_chunk(tensor: Tensor | None, samples: slice, axis: int | None, lanes: slice) -> Any:
    if tensor is None:
        return None
    return tensor[samples] if axis is None else tensor[(samples, *[slice(None)] * (axis - 1), lanes)]


def _allocate_result(chunk: Tensor | None, batch: int, axis: int | None, extent: int) -> Tensor | None:
    if chunk is None:
        return None
    return allocate_result(chunk, [batch, *(extent if i == axis else size for i, size in enumerate(chunk.shape) if i)])


def map_batch(
    function: Callable[..., Sequence[Tensor | None] | None],
    *tensors: Tensor | None,
    sample_size: int = 0,
    budget: int = 0,
    lanes: Lanes | None = None,
    chunk_batch_size: int = 0,
) -> Any:
    """Apply `function` to slices of the batch, and join each of its results into one contiguous tensor.

    Call it without gradients. `None` passes through in both directions. A function whose last operation has an `out=`
    saves the copy: it gets slices of the results among its `tensors`, and returns nothing.

    `sample_size` is the element count of the largest tensor that `function` handles for one sample, where that is not
    the first argument. A slice has about `budget` elements. A sample far beyond that is sliced along its `lanes` too.
    `chunk_batch_size` repeats the slices of an earlier call, given the batch size of its first one.
    """
    first = tensors[0]
    assert first is not None
    batch, size = first.shape[0], sample_size or get_sample_size(first)
    budget = budget or get_chunk_size(first)
    lanes = lanes if size > 2 * budget else None
    # Two slices do not pay for their copies.
    is_one_chunk = chunk_batch_size == batch if chunk_batch_size else batch <= 1 or batch * size <= 2 * budget
    with _compat.disable_autocast():
        if lanes is None and is_one_chunk:
            return tuple([None if chunk is None else _as_fresh_tensor(chunk) for chunk in function(*tensors) or ()])
        _raise_malloc_trim_threshold()
        extent = first.shape[lanes.inputs[0] or 0] if lanes else 1
        lane_slices = _split_evenly(extent, max(lanes.least, extent * budget // size) if lanes else 1)
        input_axes = lanes.inputs if lanes else [None] * len(tensors)
        results: list[Any] = []
        for samples, lane_slice in itertools.product(
            _split_evenly(batch, chunk_batch_size or max(1, budget // size)), lane_slices
        ):
            chunks = function(
                *(_get_chunk(x, samples, axis, lane_slice) for x, axis in zip(tensors, input_axes, strict=True))
            )
            if chunks is None:
                continue
            axes = lanes.results if lanes else [None] * len(chunks)
            results = results or [
                _allocate_result(chunk, batch, axis, extent) for chunk, axis in zip(chunks, axes, strict=True)
            ]
            for result, axis, chunk in zip(results, axes, chunks, strict=True):
                if chunk is not None:
                    _get_chunk(result, samples, axis, lane_slice).copy_(chunk)
            del chunks, chunk
    return tuple(results)
