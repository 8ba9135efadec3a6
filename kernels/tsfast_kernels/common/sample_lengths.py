# mypy: allow-untyped-defs
"""Padded batches, in which sample b has `lengths[b]` valid rows. `lengths` is None for a batch without padding."""

import triton
import triton.language as tl
from torch import Tensor


def make_contiguous(lengths: Tensor | None) -> Tensor | None:
    return None if lengths is None else lengths.contiguous()


@triton.jit
def load_length(lengths, batch, max_length):
    """The sample's number of valid rows, clamped to [1, `max_length`]."""
    if lengths is not None:
        max_length = tl.minimum(tl.maximum(tl.load(lengths + batch), 1), max_length).to(tl.int32)
    return max_length


@triton.jit
def zero_padding(values, rows, length, lengths):
    """`values` with zeros in the rows from `length` on. Without `lengths` it compiles to nothing."""
    if lengths is not None:
        values = tl.where(rows < length, values, 0.0)
    return values
