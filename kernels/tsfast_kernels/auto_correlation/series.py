# mypy: allow-untyped-defs
"""The kernels take tensors [B,rows,G,D]. A series is one of the G groups of one sample, and has its own delays."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl  # noqa: F401 (Triton's interpreter requires it among a kernel's globals)
from torch import Tensor

from ..common.sample_lengths import load_length, make_contiguous
from ..common.tiles import get_head_matrix, split_index


class SampleLengths(NamedTuple):
    """Each sample's number of valid queries, which is its period, and of valid keys. None stands for all rows."""

    queries: Tensor | None = None
    keys: Tensor | None = None


def get_sample_lengths(lengths: Tensor | None, key_lengths: Tensor | None) -> SampleLengths:
    return SampleLengths(make_contiguous(lengths), make_contiguous(key_lengths))


def is_per_channel(x: Tensor) -> bool:
    return x.shape[3] == 1 and x.shape[2] > 1


def coalesce_series(x: Tensor) -> Tensor:
    """Make series of one channel contiguous along time, so that a warp reads whole cache lines."""
    return x.transpose(1, 2).contiguous().transpose(1, 2) if is_per_channel(x) else x


def split_groups(x: Tensor, group_count: int) -> Tensor:
    """[B,rows,C] as [B,rows,G,C/G]."""
    return x.unsqueeze(2) if group_count == 1 else coalesce_series(torch.unflatten(x, 2, (group_count, -1)))


def allocate_series(like: Tensor, row_count: int) -> Tensor:
    """An uninitialised [B,row_count,G,D] in the layout of `coalesce_series`."""
    batch_size, _, group_count, channel_count = like.shape
    if is_per_channel(like):
        return like.new_empty((batch_size, group_count, row_count, 1)).transpose(1, 2)
    return like.new_empty((batch_size, row_count, group_count, channel_count))


@triton.jit
def get_series_matrix(x, strides, series, group_count, row_count, channel_count):
    batch, group = split_index(series, group_count)
    return get_head_matrix(x, strides, batch, group, row_count, channel_count)


@triton.jit
def load_series_lengths(lengths, key_lengths, batch, length, query_count, key_count):
    """The sample's period, and its numbers of valid queries and keys, which do not exceed the period."""
    key_count = load_length(key_lengths, batch, load_length(lengths, batch, key_count))
    return load_length(lengths, batch, length), load_length(lengths, batch, query_count), key_count
