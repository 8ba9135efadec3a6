# mypy: allow-untyped-defs
"""Autoformer's seasonal norm: LayerNorm over channels, minus its own mean over time.

A program reads its sample twice, first for the mean, and then from the cache. If the samples are too few to occupy the
GPU, each is split in time, and a kernel of its own first sums each split.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import MAX_SPLITS, Options, ceil_div
from ..common.device import Hardware, get_hardware
from ..common.launcher import launch
from ..common.tiles import (
    get_packed_matrix,
    get_row_range,
    get_sample_matrix,
    load_tile,
    load_vector,
    split_index,
    store_tile,
)
from .norm import differentiate_normalization, get_norm_config, normalize_rows, supports_layer_norm
from .rows import SavedTensors, get_norm_dtype, make_contiguous, sum_partial_grads


@triton.jit
def _sum_rows(matrix, first, last, columns, eps, BLOCK_T: tl.constexpr):
    """The sum of some rows, each normalised first unless `eps` is None."""
    total = tl.zeros([BLOCK_T, columns.shape[1]], tl.float32)
    for start in range(first, last, BLOCK_T):
        values = load_tile(matrix, start + tl.arange(0, BLOCK_T)[:, None], columns).to(tl.float32)
        if eps is not None:
            values, _ = normalize_rows(values, columns, matrix[4], eps)
        total += values
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def _compute_time_mean(sample, sums, batch, splits, length, channels, columns, eps, BLOCK_T: tl.constexpr):
    if sums is None:
        total = _sum_rows(sample, 0, length, columns, eps, BLOCK_T)
    else:
        total = _sum_rows(get_packed_matrix(sums, batch, splits, channels), 0, splits, columns, None, BLOCK_T)
    return total / length


@triton.jit(do_not_specialize=["length", "rows_per_program"])
def seasonal_norm_sums_kernel(
    x, sums, x_strides, length, rows_per_program, channels, eps, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr
):
    batch, split = split_index(tl.program_id(0), tl.cdiv(length, rows_per_program))
    columns = tl.arange(0, BLOCK_C)[None, :]
    first, last = get_row_range(split, rows_per_program, length)
    total = _sum_rows(get_sample_matrix(x, x_strides, batch, length, channels), first, last, columns, eps, BLOCK_T)
    store_tile(get_packed_matrix(sums, tl.program_id(0), 1, channels), 0, columns, total)


@triton.jit(do_not_specialize=["length", "rows_per_program"])
def seasonal_norm_kernel(
    x,
    weight,
    bias,
    sums,
    out,
    x_strides,
    length,
    rows_per_program,
    channels,
    eps,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    splits = tl.cdiv(length, rows_per_program)
    batch, split = split_index(tl.program_id(0), splits)
    columns = tl.arange(0, BLOCK_C)[None, :]
    x = get_sample_matrix(x, x_strides, batch, length, channels)
    mean = _compute_time_mean(x, sums, batch, splits, length, channels, columns, eps, BLOCK_T)
    # The bias cancels, unless it is not finite.
    gamma = load_vector(weight, columns, channels) + 0.0 * load_vector(bias, columns, channels)
    first, last = get_row_range(split, rows_per_program, length)
    for start in range(first, last, BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        normalized, _ = normalize_rows(load_tile(x, rows, columns).to(tl.float32), columns, channels, eps)
        store_tile(get_packed_matrix(out, batch, length, channels), rows, columns, (normalized - mean) * gamma)


@triton.jit(do_not_specialize=["length", "rows_per_program"])
def seasonal_norm_backward_kernel(
    grad, x, weight, sums, dx, partial_grads, grad_strides, x_strides, length, rows_per_program, channels, eps,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    splits = tl.cdiv(length, rows_per_program)
    batch, split = split_index(tl.program_id(0), splits)
    columns = tl.arange(0, BLOCK_C)[None, :]
    grad = get_sample_matrix(grad, grad_strides, batch, length, channels)
    x = get_sample_matrix(x, x_strides, batch, length, channels)
    mean = _compute_time_mean(grad, sums, batch, splits, length, channels, columns, None, BLOCK_T)
    gamma = load_vector(weight, columns, channels)
    weight_grads = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    first, last = get_row_range(split, rows_per_program, length)
    for start in range(first, last, BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        grad_output = load_tile(grad, rows, columns).to(tl.float32) - mean
        normalized, factor = normalize_rows(load_tile(x, rows, columns).to(tl.float32), columns, channels, eps)
        weight_grads += grad_output * normalized
        grads = differentiate_normalization(grad_output * gamma, normalized, factor, columns, channels)
        store_tile(get_packed_matrix(dx, batch, length, channels), rows, columns, grads)
    partial_grad = get_packed_matrix(partial_grads, tl.program_id(0), 2, channels)
    store_tile(partial_grad, 0, columns, tl.sum(weight_grads, 0, keep_dims=True))
    store_tile(partial_grad, 1, columns, 0.0)


def get_seasonal_norm_split(batch: int, length: int, block: int, gpu: Hardware) -> int:
    """Steps per program. A split costs a further launch, and each of its programs reads the sums of all."""
    splits = min(4 * gpu.sm_count // batch, MAX_SPLITS) if batch < 2 * gpu.sm_count else 1
    return ceil_div(length, splits * block) * block


def _plan_launch(x: Tensor, eps: float | None) -> tuple[int, int, Tensor | None, Options]:
    """Programs, steps for each, the sums of x's splits if there are any, and the options."""
    (batch, length, channels), gpu = x.shape, get_hardware(x.get_device())
    options = get_norm_config(channels, gpu)
    rows_per_program = get_seasonal_norm_split(batch, length, options["BLOCK_T"], gpu)
    program_count, sums = batch * ceil_div(length, rows_per_program), None
    if program_count > batch:
        sums = x.new_empty((program_count, channels), dtype=torch.float32)
        launch(
            seasonal_norm_sums_kernel,
            (program_count,),
            x,
            sums,
            x.stride(),
            length,
            rows_per_program,
            channels,
            eps,
            **options,
        )
    return program_count, rows_per_program, sums, options


def supports_seasonal_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> bool:
    return x.dim() == 3 and supports_layer_norm(x, weight, bias, eps)


def seasonal_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, SavedTensors]:
    (_, length, channels), out = x.shape, x.new_empty(x.shape, dtype=get_norm_dtype(x, x.dtype))
    program_count, rows_per_program, sums, options = _plan_launch(x, float(eps))
    launch(
        seasonal_norm_kernel, (program_count,), x, make_contiguous(weight), make_contiguous(bias), sums, out,
        x.stride(), length, rows_per_program, channels, float(eps), **options,
    )  # fmt: skip
    return out, ()


def seasonal_norm_backward(
    grad: Tensor,
    saved_tensors: SavedTensors,
    needs_input_grad: Sequence[bool],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    (_, length, channels), dx = x.shape, x.new_empty(x.shape)
    program_count, rows_per_program, sums, options = _plan_launch(grad, None)
    partial_grads = x.new_empty((program_count, 2 * channels), dtype=torch.float32)
    launch(
        seasonal_norm_backward_kernel, (program_count,), grad, x, make_contiguous(weight), sums, dx, partial_grads,
        grad.stride(), x.stride(), length, rows_per_program, channels, float(eps), **options,
    )  # fmt: skip
    return dx, *sum_partial_grads(partial_grads, weight.shape, weight.shape)
