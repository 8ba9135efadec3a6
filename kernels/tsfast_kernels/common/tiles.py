# mypy: allow-untyped-defs
"""Addressing shared by all kernels. Every product of an index and a stride is taken in 64 bits.

Row and column indices must broadcast against each other, and negative indices must be masked.

Device functions have no type annotations, here or elsewhere, because Triton compiles according to them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Matrix(NamedTuple):
    """A strided two-dimensional view. Loads beyond its last row or column give zeros, and stores there are dropped."""

    pointer: Any
    row_stride: Any
    column_stride: Any
    row_count: Any
    column_count: Any


@triton.jit
def _extend_to_int64(number):
    """Two zero-extended 32-bit numbers multiply in one instruction; sign-extended ones take five."""
    number += tl.zeros([], tl.int32)  # constants become tensors
    if number.dtype == tl.int32:
        number = number.to(tl.uint32)
    return number.to(tl.int64)


@triton.jit
def get_offset(index, stride):
    return _extend_to_int64(index) * _extend_to_int64(stride)


@triton.jit
def get_head_matrix(x, strides, batch, head, row_count, column_count):
    """`x[batch, :, head, :]` of a four-dimensional tensor."""
    pointer = x + get_offset(batch, strides[0]) + get_offset(head, strides[2])
    return Matrix(pointer, strides[1], strides[3], row_count, column_count)


@triton.jit
def get_sample_matrix(x, strides, batch, row_count, column_count):
    """`x[batch]` of a three-dimensional tensor."""
    return Matrix(x + get_offset(batch, strides[0]), strides[1], strides[2], row_count, column_count)


@triton.jit
def get_packed_matrix(x, index, row_count, column_count):
    """`x[index]` of a contiguous tensor whose last two sizes are `row_count` and `column_count`."""
    return Matrix(x + get_offset(index, row_count) * column_count, column_count, 1, row_count, column_count)


@triton.jit
def get_pointers(matrix, rows, columns):
    return matrix.pointer + get_offset(columns, matrix.column_stride) + get_offset(rows, matrix.row_stride)


@triton.jit
def _get_bounds_mask(matrix, rows, columns, mask):
    # The compiler folds `where` away. The interpreter needs it, as it turns broadcast scalar conditions into integers.
    return tl.where((rows < matrix.row_count) & (columns < matrix.column_count) & mask, True, False)


@triton.jit
def load_tile(matrix, rows, columns, mask=True):
    return tl.load(get_pointers(matrix, rows, columns), _get_bounds_mask(matrix, rows, columns, mask), other=0)


@triton.jit
def store_tile(matrix, rows, columns, values, mask=True):
    tl.store(get_pointers(matrix, rows, columns), values, _get_bounds_mask(matrix, rows, columns, mask))


@triton.jit
def split_index(index, size):
    """`divmod`, for unflattening a program index: only the first grid axis may exceed 65,535."""
    return index // size, index % size


@triton.jit
def wrap_rows(rows, length):
    """`rows % length` for `rows < 2 * length`, without a division: a negative number is large as unsigned."""
    return tl.minimum(rows.to(tl.uint32), (rows - length).to(tl.uint32)).to(tl.int32)


@triton.jit
def get_matrix(x, strides, row_count, column_count):
    """A two-dimensional tensor."""
    return Matrix(x, strides[0], strides[1], row_count, column_count)


@triton.jit
def load_vector(x, indices, size):
    """Elements of a contiguous parameter, in fp32. If `x` is None, they are zeros."""
    values = tl.zeros(indices.shape, tl.float32)
    if x is not None:
        values = tl.load(x + indices, indices < size, other=0).to(tl.float32)
    return values


@triton.jit
def get_row_range(program, rows_per_program, row_count):
    """The start and the exclusive end of the rows of `program`."""
    start = program * rows_per_program
    return start, start + tl.minimum(rows_per_program, row_count - start)
