# mypy: allow-untyped-defs
"""Bias, activation and dropout in one pass each way, for hidden layers too wide for `feed_forward_block`."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import ceil_div
from ..common.device import get_hardware
from ..common.dropout import apply_dropout, get_dropout_params
from ..common.launcher import launch
from ..common.tiles import get_matrix, get_packed_matrix, get_row_range, load_tile, load_vector, split_index, store_tile
from .rows import (
    STREAMING_PROGRAMS,
    SavedTensors,
    divide_rows,
    flatten_to_rows,
    get_elementwise_config,
    make_contiguous,
)


@triton.jit
def apply_activation(x, ACTIVATION: tl.constexpr):
    """The activation, and its slope. The compiler drops whichever goes unused."""
    if ACTIVATION == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * below, below + x * 0.3989422804014327 * tl.exp2(x * x * -0.7213475204444817)
    else:
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    return value, slope


@triton.jit(do_not_specialize=["row_count"])
def activate_kernel(
    x, bias, seed, out, x_strides, row_count, channels, dropout_params,
    ACTIVATION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    block, channel_block = split_index(tl.program_id(0), tl.cdiv(channels, BLOCK_C))
    rows = block * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    values = load_tile(get_matrix(x, x_strides, row_count, channels), rows, columns).to(tl.float32)
    values, _ = apply_activation(values + load_vector(bias, columns, channels), ACTIVATION)
    store_tile(
        get_packed_matrix(out, 0, row_count, channels),
        rows,
        columns,
        apply_dropout(values, seed, dropout_params, rows, columns),
    )


@triton.jit(do_not_specialize=["row_count", "rows_per_program"])
def activate_backward_kernel(
    grad, x, bias, seed, dx, partial_grads, grad_strides, x_strides, row_count, rows_per_program, channels,
    dropout_params, ACTIVATION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    row_group, channel_block = split_index(tl.program_id(0), tl.cdiv(channels, BLOCK_C))
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    shift = load_vector(bias, columns, channels)
    bias_grads = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    first, last = get_row_range(row_group, rows_per_program, row_count)
    for start in range(first, last, BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        grad_output = load_tile(get_matrix(grad, grad_strides, row_count, channels), rows, columns).to(tl.float32)
        values = load_tile(get_matrix(x, x_strides, row_count, channels), rows, columns).to(tl.float32)
        _, slopes = apply_activation(values + shift, ACTIVATION)
        grads = apply_dropout(grad_output, seed, dropout_params, rows, columns) * slopes
        store_tile(get_packed_matrix(dx, 0, row_count, channels), rows, columns, grads)
        bias_grads += grads
    if partial_grads is not None:
        store_tile(
            get_packed_matrix(partial_grads, row_group, 1, channels), 0, columns, tl.sum(bias_grads, 0, keep_dims=True)
        )


def supports_activate(
    x: Tensor, bias: Tensor | None, activation: str, dropout_p: float, seed: Tensor | None = None
) -> bool:
    return bias is None or bias.shape == x.shape[-1:]


def activate(
    x: Tensor, bias: Tensor | None, activation: str, dropout_p: float, seed: Tensor | None = None
) -> tuple[Tensor, SavedTensors]:
    """dropout(activation(x + bias))."""
    out, x = x.new_empty(x.shape), flatten_to_rows(x)
    row_count, channels = x.shape
    options = get_elementwise_config(channels, x.dtype, get_hardware(x.get_device()))
    launch(
        activate_kernel, (ceil_div(row_count, options["BLOCK_T"]) * ceil_div(channels, options["BLOCK_C"]),),
        x, make_contiguous(bias), seed, out, x.stride(), row_count, channels, get_dropout_params(dropout_p),
        activation, **options,
    )  # fmt: skip
    return out, ()


def activate_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, bias: Tensor | None, activation: str, dropout_p: float, seed: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    dx, grad, x = x.new_empty(x.shape), flatten_to_rows(grad), flatten_to_rows(x)
    (row_count, channels), gpu = x.shape, get_hardware(x.get_device())
    options = get_elementwise_config(channels, x.dtype, gpu)
    channel_block_count = ceil_div(channels, options["BLOCK_C"])
    rows_per_program, row_group_count = divide_rows(
        row_count, options["BLOCK_T"], channel_block_count, STREAMING_PROGRAMS, gpu
    )
    partial_grads = None if bias is None else x.new_empty((row_group_count, channels), dtype=torch.float32)
    launch(
        activate_backward_kernel, (row_group_count * channel_block_count,), grad, x, make_contiguous(bias), seed, dx,
        partial_grads,
        grad.stride(), x.stride(), row_count, rows_per_program, channels, get_dropout_params(dropout_p), activation,
        **options,
    )  # fmt: skip
    return dx, None if partial_grads is None else partial_grads.sum(0)
