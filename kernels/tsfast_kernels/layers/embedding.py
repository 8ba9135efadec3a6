# mypy: allow-untyped-defs
"""A series' embedding in one pass each way: the circular convolution, the other embeddings, and dropout.

The input has few channels, so each step's *patch*, its neighbours in every channel, is one short row of a matmul.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import (
    MIN_DOT_SIZE,
    Options,
    cache_config,
    ceil_div,
    count_warps,
    fit_block,
)
from ..common.device import Hardware, get_accurate_dot_precision, get_hardware
from ..common.dropout import apply_dropout, get_dropout_params
from ..common.launcher import get_strides, launch
from ..common.tiles import (
    get_matrix,
    get_offset,
    get_packed_matrix,
    get_row_range,
    get_sample_matrix,
    load_tile,
    load_vector,
    split_index,
    store_tile,
)
from ..common.tiles import wrap_rows as wrapped
from .rows import (
    Gradients,
    SavedTensors,
    divide_rows,
    flatten_to_rows,
    get_matmul_dtype,
    has_matmul_dtypes,
    make_contiguous,
    sum_partial_grads,
)

MAX_PATCH = 64  # input channels times taps
EMBEDDING_PROGRAMS = 2  # per SM: fewer than other kernels take, since the partial gradients are larger
_CALENDAR_INDEX = 4  # among the arguments


@triton.jit
def shift_steps(steps, shift, length):
    """`(steps + shift) % length`, for a shift of at most `length` either way."""
    steps += shift
    return wrapped(tl.where(steps < 0, steps + length, steps), length)


@triton.jit
def load_patches(x, x_strides, rows, k, row_count, length, inputs, TAPS: tl.constexpr):
    """[rows, k] in fp32, where k counts channels and within them taps, as the weight does."""
    batch, step = split_index(rows, length)
    channel, tap = split_index(k, TAPS)
    steps = shift_steps(step, tap - TAPS // 2, length)
    sample = get_sample_matrix(x, x_strides, batch, length, inputs)
    return load_tile(sample, steps, channel, rows < row_count).to(tl.float32)


@triton.jit(do_not_specialize=["batch_stride", "row_count", "length", "inputs"])
def embed_kernel(
    x, weight, bias, positions, calendar, seed, out, copy, batch_stride, x_strides, position_strides, calendar_strides,
    row_count, length, inputs, channels, dropout_params,
    TAPS: tl.constexpr, PRECISION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    block, channel_block = split_index(tl.program_id(0), tl.cdiv(channels, BLOCK_C))
    rows = block * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    k = tl.arange(0, BLOCK_K)
    patches = load_patches(
        x, (batch_stride, x_strides[0], x_strides[1]), rows, k[None, :], row_count, length, inputs, TAPS
    )
    channel, tap = split_index(k[None, :], TAPS)
    store_tile(
        get_packed_matrix(copy, 0, row_count, inputs), rows, channel, patches, (tap == TAPS // 2) & (channel_block == 0)
    )
    filters = load_tile(get_packed_matrix(weight, 0, channels, inputs * TAPS), columns, k[:, None]).to(tl.float32)
    total = tl.dot(patches, filters, input_precision=PRECISION) + load_vector(bias, columns, channels)
    if positions is not None:
        table = get_sample_matrix(positions, position_strides, 0, length, channels)
        total += load_tile(table, rows % length, columns).to(tl.float32)
    if calendar is not None:
        total += load_tile(get_matrix(calendar, calendar_strides, row_count, channels), rows, columns).to(tl.float32)
    store_tile(
        get_packed_matrix(out, 0, row_count, channels),
        rows,
        columns,
        apply_dropout(total, seed, dropout_params, rows, columns),
    )


@triton.jit(do_not_specialize=["row_count", "rows_per_program", "length", "inputs"])
def embed_backward_kernel(
    grad, x, seed, dcalendar, partial_grads, grad_strides, row_count, rows_per_program, length, inputs,
    channels, dropout_params,
    TAPS: tl.constexpr, PRECISION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A patch gets a 1 after its last entry, so that the same matmul gives the gradient of the bias."""
    row_group, channel_block = split_index(tl.program_id(0), tl.cdiv(channels, BLOCK_C))
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    k, size = tl.arange(0, BLOCK_K), inputs * TAPS
    total = tl.zeros([BLOCK_K, BLOCK_C], tl.float32)
    x_strides = (length * inputs, inputs, 1)  # x is the contiguous copy
    first, last = get_row_range(row_group, rows_per_program, row_count)
    for start in range(first, last, BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)
        grads = load_tile(get_matrix(grad, grad_strides, row_count, channels), rows[:, None], columns).to(tl.float32)
        grads = apply_dropout(grads, seed, dropout_params, rows[:, None], columns)
        if dcalendar is not None:
            store_tile(get_packed_matrix(dcalendar, 0, row_count, channels), rows[:, None], columns, grads)
        patches = load_patches(x, x_strides, rows[None, :], k[:, None], row_count, length, inputs, TAPS)
        total = tl.dot(tl.where(k[:, None] == size, 1.0, patches), grads, total, input_precision=PRECISION)
    partial_grads += get_offset(row_group, channels * (size + 1))
    store_tile(get_packed_matrix(partial_grads, 0, channels, size), columns, k[:, None], total)
    bias_grads = tl.sum(tl.where(k[:, None] == size, total, 0.0), 0, keep_dims=True)
    tl.store(partial_grads + channels * size + columns, bias_grads, columns < channels)


@cache_config
def get_embedding_config(channels: int, patch: int, gpu: Hardware) -> Options:
    block_k = fit_block(patch, MIN_DOT_SIZE, MAX_PATCH)
    block_c = fit_block(channels, MIN_DOT_SIZE, 128 if block_k == MIN_DOT_SIZE and gpu.has_tf32 else 64)
    return {"BLOCK_T": 32, "BLOCK_C": block_c, "BLOCK_K": block_k, "num_warps": count_warps(256, gpu), "num_stages": 2}


def supports_embed(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, calendar: Tensor | None,
    padding: int, dropout_p: float, seed: Tensor | None = None,
) -> bool:  # fmt: skip
    """The series and the positions are data, so the kernel has no gradient for them."""
    (batch, length, inputs), channels = x.shape, weight.shape[0]
    return (
        weight.shape[1:] == (inputs, 2 * padding + 1)
        and weight.shape[1:].numel() < MAX_PATCH
        and has_matmul_dtypes(x, weight, bias)
        and not x.requires_grad
        and (positions is None or (positions.shape == (1, length, channels) and not positions.requires_grad))
        and (calendar is None or calendar.shape == (batch, length, channels))
    )


def _get_launch_options(x: Tensor, weight: Tensor) -> dict[str, Any]:
    (channels, inputs, taps), gpu = weight.shape, get_hardware(x.get_device())
    tiles = get_embedding_config(channels, inputs * taps + 1, gpu)
    return {"TAPS": taps, "PRECISION": get_accurate_dot_precision(torch.float32, gpu), **tiles}


def embed(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, calendar: Tensor | None,
    padding: int, dropout_p: float, seed: Tensor | None = None,
) -> tuple[Tensor, SavedTensors]:  # fmt: skip
    """dropout(convolution(x) + positions + calendar), and a copy of x, as the stock code's padding makes one."""
    (batch, length, inputs), channels, options = x.shape, weight.shape[0], _get_launch_options(x, weight)
    dtypes = [other.dtype for other in (positions, calendar) if other is not None]
    out = x.new_empty(
        (batch, length, channels), dtype=functools.reduce(torch.promote_types, dtypes, get_matmul_dtype(x))
    )
    calendar, copy = None if calendar is None else flatten_to_rows(calendar), x.new_empty(x.shape)
    launch(
        embed_kernel, (ceil_div(batch * length, options["BLOCK_T"]) * ceil_div(channels, options["BLOCK_C"]),),
        x, make_contiguous(weight), make_contiguous(bias), positions, calendar, seed, out, copy,
        x.stride(0), x.stride()[1:], get_strides(positions), get_strides(calendar), batch * length, length, inputs,
        channels, get_dropout_params(dropout_p), **options,
    )  # fmt: skip
    return out, (copy,)


def embed_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, calendar: Tensor | None,
    padding: int, dropout_p: float, seed: Tensor | None = None,
) -> Gradients:  # fmt: skip
    (x,) = saved_tensors
    (batch, length, inputs), channels, options = x.shape, weight.shape[0], _get_launch_options(x, weight)
    grad_output, dcalendar = flatten_to_rows(grad), None
    if calendar is not None and seed is not None and needs_input_grad[_CALENDAR_INDEX]:
        dcalendar = calendar.new_empty(grad.shape)
    channel_block_count, gpu = ceil_div(channels, options["BLOCK_C"]), get_hardware(x.get_device())
    rows_per_program, row_group_count = divide_rows(
        batch * length, options["BLOCK_T"], channel_block_count, EMBEDDING_PROGRAMS, gpu
    )
    partial_grads = x.new_empty((row_group_count, weight.numel() + channels), dtype=torch.float32)
    launch(
        embed_backward_kernel, (row_group_count * channel_block_count,), grad_output, x, seed, dcalendar,
        partial_grads, grad_output.stride(),
        batch * length, rows_per_program, length, inputs, channels, get_dropout_params(dropout_p), **options,
    )  # fmt: skip
    return (
        None,
        *sum_partial_grads(partial_grads, weight.shape, (channels,)),
        None,
        grad if dcalendar is None else dcalendar,
    )
