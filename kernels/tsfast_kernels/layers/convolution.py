# mypy: allow-untyped-defs
"""A circular convolution to a few channels, such as Autoformer's trend projection, in one pass over x each way.

It needs no padded copy. The gradient is narrow, so its patches fit one matmul row as in `embedding.py`, and one kernel
multiplies them by the weight for dx and by x for the weight's gradient.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import MIN_DOT_SIZE, Options, cache_config, ceil_div, count_warps, fit_block, limit_registers
from ..common.device import Hardware, get_accurate_dot_precision, get_hardware
from ..common.launcher import launch
from ..common.tiles import (
    Matrix,
    get_offset,
    get_packed_matrix,
    get_row_range,
    get_sample_matrix,
    load_tile,
    load_vector,
    split_index,
    store_tile,
)
from .embedding import MAX_PATCH, load_patches, shift_steps
from .rows import (
    STREAMING_PROGRAMS,
    Gradients,
    SavedTensors,
    divide_rows,
    get_matmul_dtype,
    has_matmul_dtypes,
    make_contiguous,
    sum_partial_grads,
)


@triton.jit(do_not_specialize=["row_count", "length", "output_count"])
def narrow_convolution_kernel(
    x, weight, bias, out, x_strides, row_count, length, channels, output_count,
    TAPS: tl.constexpr, PRECISION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_O: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    outputs = tl.arange(0, BLOCK_O)[None, :]
    batch, step = split_index(rows, length)
    x = get_sample_matrix(x, x_strides, batch, length, channels)
    total = tl.zeros([BLOCK_T, BLOCK_O], tl.float32) + load_vector(bias, outputs, output_count)
    for start in range(0, channels, BLOCK_C):
        columns = start + tl.arange(0, BLOCK_C)
        for tap in tl.static_range(TAPS):  # all but the first of these reads of a row hit the L1 cache
            values = load_tile(x, shift_steps(step, tap - TAPS // 2, length), columns[None, :], rows < row_count)
            filters = load_tile(
                Matrix(weight + tap, TAPS, channels * TAPS, channels, output_count), columns[:, None], outputs
            )
            total += tl.dot(values.to(tl.float32), filters.to(tl.float32), input_precision=PRECISION)
    store_tile(get_packed_matrix(out, 0, row_count, output_count), rows, outputs, total)


@triton.jit(do_not_specialize=["row_count", "rows_per_program", "length", "output_count"])
def narrow_convolution_backward_kernel(
    grad, x, weight, dx, partial_grads, grad_strides, x_strides, row_count, rows_per_program, length, channels,
    output_count,
    TAPS: tl.constexpr, PRECISION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Element k of a patch of the gradient belongs to output k // TAPS, and to the mirror image of tap k % TAPS."""
    row_group, channel_block = split_index(tl.program_id(0), tl.cdiv(channels, BLOCK_C))
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    k = tl.arange(0, BLOCK_K)
    output, tap = split_index(k[:, None], TAPS)
    weight_offsets = (output * channels + columns) * TAPS + (TAPS - 1 - tap)
    is_weight = (output < output_count) & (columns < channels)
    filters = tl.load(weight + weight_offsets, is_weight, other=0).to(tl.float32)
    weight_grads = tl.zeros([BLOCK_K, BLOCK_C], tl.float32)
    first, last = get_row_range(row_group, rows_per_program, row_count)
    for start in range(first, last, BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        batch, step = split_index(rows, length)
        patches = load_patches(grad, grad_strides, rows, k[None, :], row_count, length, output_count, TAPS)
        store_tile(
            get_packed_matrix(dx, 0, row_count, channels),
            rows,
            columns,
            tl.dot(patches, filters, input_precision=PRECISION),
        )
        values = load_tile(get_sample_matrix(x, x_strides, batch, length, channels), step, columns, rows < row_count)
        weight_grads += tl.dot(tl.trans(patches), values.to(tl.float32), input_precision=PRECISION)
    tl.store(
        partial_grads + get_offset(row_group, output_count * channels * TAPS) + weight_offsets, weight_grads, is_weight
    )


@cache_config
def get_narrow_forward_config(channels: int, output_count: int, gpu: Hardware) -> Options:
    block_c, block_o = fit_block(channels, MIN_DOT_SIZE, 32), fit_block(output_count, MIN_DOT_SIZE, 32)
    return {"BLOCK_T": 32, "BLOCK_C": block_c, "BLOCK_O": block_o, "num_warps": 2, "num_stages": 2}


@cache_config
def get_narrow_backward_config(channels: int, patch_size: int, gpu: Hardware) -> Options:
    block_k = fit_block(patch_size, MIN_DOT_SIZE, MAX_PATCH)
    block_c = fit_block(channels, MIN_DOT_SIZE, 64)
    return {
        "BLOCK_T": 32,
        "BLOCK_C": block_c,
        "BLOCK_K": block_k,
        "num_warps": count_warps(128, gpu),
        "num_stages": 2,
        **limit_registers(255, gpu),
    }


def supports_narrow_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> bool:
    if x.dim() != 3 or weight.shape[1:] != (x.shape[2], 2 * padding + 1):
        return False
    output_count, channels, tap_count = weight.shape
    is_narrow = output_count * tap_count <= min(channels, MAX_PATCH) and output_count <= 32
    # Users may refill an input window before the backward pass, since the stock code saves only its padded copy.
    saves_window = torch.is_grad_enabled() and weight.requires_grad and not x.requires_grad
    return is_narrow and not saves_window and padding <= x.shape[1] and has_matmul_dtypes(x, weight, bias)


def narrow_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> tuple[Tensor, SavedTensors]:
    (batch, length, channels), output_count, gpu = x.shape, weight.shape[0], get_hardware(x.get_device())
    out = x.new_empty((batch, length, output_count), dtype=get_matmul_dtype(x))
    options = get_narrow_forward_config(channels, output_count, gpu)
    launch(
        narrow_convolution_kernel, (ceil_div(batch * length, options["BLOCK_T"]),), x, make_contiguous(weight),
        make_contiguous(bias), out, x.stride(), batch * length, length, channels, output_count,
        weight.shape[2], get_accurate_dot_precision(torch.float32, gpu), **options,
    )  # fmt: skip
    return out, ()


def narrow_convolution_backward(
    grad: Tensor,
    saved_tensors: SavedTensors,
    needs_input_grad: Sequence[bool],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int = 0,
) -> Gradients:
    (batch, length, channels), (output_count, _, tap_count), gpu = x.shape, weight.shape, get_hardware(x.get_device())
    options = get_narrow_backward_config(channels, output_count * tap_count, gpu)
    channel_block_count = ceil_div(channels, options["BLOCK_C"])
    rows_per_program, row_group_count = divide_rows(
        batch * length, options["BLOCK_T"], channel_block_count, STREAMING_PROGRAMS, gpu
    )
    dx, partial_grads = x.new_empty(x.shape), x.new_empty((row_group_count, weight.numel()), dtype=torch.float32)
    launch(
        narrow_convolution_backward_kernel, (row_group_count * channel_block_count,), grad, x, make_contiguous(weight),
        dx, partial_grads, grad.stride(), x.stride(), batch * length, rows_per_program, length, channels, output_count,
        tap_count, get_accurate_dot_precision(torch.float32, gpu), **options,
    )  # fmt: skip
    return (
        dx,
        *sum_partial_grads(partial_grads, weight.shape),
        None if bias is None else grad.sum((0, 1), dtype=torch.float32),
    )
