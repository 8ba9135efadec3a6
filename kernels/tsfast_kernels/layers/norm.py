# mypy: allow-untyped-defs
"""Residual sum, dropout and LayerNorm in one pass each way. Nothing is saved: the backward pass normalises again."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import Options, cache_config, ceil_div, count_warps, limit_registers, next_power_of_2
from ..common.device import Hardware, get_hardware
from ..common.dropout import apply_dropout, get_dropout_params
from ..common.launcher import get_strides, launch
from ..common.tiles import get_matrix, get_packed_matrix, get_row_range, load_tile, load_vector, store_tile
from .rows import (
    STREAMING_PROGRAMS,
    Gradients,
    SavedTensors,
    divide_rows,
    flatten_to_rows,
    get_norm_dtype,
    make_contiguous,
)

MAX_NORM_WIDTH = 8192


@triton.jit
def normalize_rows(values, columns, channels, eps):
    """Rows with mean 0 and variance 1, and the factor that took them there. Columns beyond `channels` hold zeros."""
    centred = tl.where(columns < channels, values - tl.sum(values, 1, keep_dims=True) / channels, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / channels + eps)
    return centred * factor, factor


@triton.jit
def differentiate_normalization(grad_normalized, normalized, factor, columns, channels):
    """The gradient of the values, for that of the rows that `normalize_rows` gave."""
    projection = tl.sum(grad_normalized * normalized, 1, keep_dims=True)
    grads = grad_normalized - (tl.sum(grad_normalized, 1, keep_dims=True) + normalized * projection) * (1.0 / channels)
    return tl.where(columns < channels, grads * factor, 0.0)


@triton.jit
def _add_residual(x, update, update_bias, seed, dropout_params, rows, columns):
    """`update` is None for a plain LayerNorm."""
    total = load_tile(x, rows, columns).to(tl.float32)
    if update is not None:
        values = load_tile(update, rows, columns).to(tl.float32)
        if update_bias is not None:
            values += load_vector(update_bias, columns, update.column_count)
        total += apply_dropout(values, seed, dropout_params, rows, columns)
    return total


@triton.jit(do_not_specialize=["row_count"])
def residual_norm_kernel(
    x, update, update_bias, weight, bias, seed, out, x_strides, update_strides, row_count, channels, eps,
    dropout_params, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = tl.arange(0, BLOCK_C)[None, :]
    x = get_matrix(x, x_strides, row_count, channels)
    if update is not None:
        update = get_matrix(update, update_strides, row_count, channels)
    normalized, _ = normalize_rows(
        _add_residual(x, update, update_bias, seed, dropout_params, rows, columns), columns, channels, eps
    )
    result = normalized * load_vector(weight, columns, channels) + load_vector(bias, columns, channels)
    store_tile(get_packed_matrix(out, 0, row_count, channels), rows, columns, result)


@triton.jit(do_not_specialize=["row_count", "rows_per_program"])
def residual_norm_backward_kernel(
    grad, x, update, update_bias, weight, seed, dx, dupdate, partial_grads, grad_strides, x_strides, update_strides,
    row_count, rows_per_program, channels, eps, dropout_params, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK_C)[None, :]
    grad = get_matrix(grad, grad_strides, row_count, channels)
    x = get_matrix(x, x_strides, row_count, channels)
    if update is not None:
        update = get_matrix(update, update_strides, row_count, channels)
    gamma = load_vector(weight, columns, channels)
    weight_grads = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    bias_grads = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    update_bias_grads = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    first, last = get_row_range(tl.program_id(0), rows_per_program, row_count)
    for start in range(first, last, BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        grad_output = load_tile(grad, rows, columns).to(tl.float32)
        normalized, factor = normalize_rows(
            _add_residual(x, update, update_bias, seed, dropout_params, rows, columns), columns, channels, eps
        )
        weight_grads += grad_output * normalized
        bias_grads += grad_output
        grads = differentiate_normalization(grad_output * gamma, normalized, factor, columns, channels)
        store_tile(get_packed_matrix(dx, 0, row_count, channels), rows, columns, grads)
        update_grads = apply_dropout(grads, seed, dropout_params, rows, columns)
        if dupdate is not None:
            store_tile(get_packed_matrix(dupdate, 0, row_count, channels), rows, columns, update_grads)
        if update_bias is not None:
            update_bias_grads += update_grads
    partial_grad = get_packed_matrix(partial_grads, tl.program_id(0), 2 if update_bias is None else 3, channels)
    if update_bias is not None:
        store_tile(partial_grad, 2, columns, tl.sum(update_bias_grads, 0, keep_dims=True))
    store_tile(partial_grad, 0, columns, tl.sum(weight_grads, 0, keep_dims=True))
    store_tile(partial_grad, 1, columns, tl.sum(bias_grads, 0, keep_dims=True))


@cache_config
def get_norm_config(channels: int, gpu: Hardware) -> Options:
    """Eight elements to a thread. Up to 128 channels, a row lies within one warp, and its sums need no barrier."""
    block_c = next_power_of_2(channels)
    block_t = max(1, 1024 // block_c)
    warps = count_warps(min(block_t * block_c // 8, 512), gpu)
    # Without a register limit, ptxas spills to make room for one more program.
    return {"BLOCK_T": block_t, "BLOCK_C": block_c, "num_warps": warps, **limit_registers(128, gpu)}


def supports_layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> bool:
    """A row must fit one tile. Without `eps`, the zero rows that pad a tile would turn NaN."""
    fits = weight.shape == x.shape[-1:] and (bias is None or bias.shape == weight.shape)
    return fits and x.shape[-1] <= MAX_NORM_WIDTH and eps > 0


def supports_residual_norm(
    x: Tensor, update: Any, update_bias: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    dropout_p: float, dropout_mask: Tensor | None = None,
) -> bool:  # fmt: skip
    has_matching_shapes = x.shape == update.shape and (update_bias is None or update_bias.shape == weight.shape)
    return has_matching_shapes and supports_layer_norm(x, weight, bias, eps)


def residual_norm(
    x: Tensor, update: Any, update_bias: Tensor | None, weight: Tensor, bias: Tensor | None,
    eps: float, dropout_p: float, dropout_mask: Tensor | None = None,
) -> tuple[Tensor, SavedTensors]:  # fmt: skip
    """LayerNorm over channels of x + dropout(update + update_bias). `dropout_mask` is the seed of one."""
    sum_dtype = x.dtype if update is None else torch.promote_types(x.dtype, update.dtype)
    out = x.new_empty(x.shape, dtype=get_norm_dtype(x, sum_dtype))
    x, update = flatten_to_rows(x), None if update is None else flatten_to_rows(update)
    row_count, channels = x.shape
    options = get_norm_config(channels, get_hardware(x.get_device()))
    launch(
        residual_norm_kernel, (ceil_div(row_count, options["BLOCK_T"]),), x, update,
        *map(make_contiguous, (update_bias, weight, bias)), dropout_mask, out, x.stride(), get_strides(update),
        row_count, channels, float(eps), get_dropout_params(dropout_p), **options,
    )  # fmt: skip
    return out, ()


def residual_norm_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, update: Any, update_bias: Tensor | None, weight: Tensor, bias: Tensor | None,
    eps: float, dropout_p: float, dropout_mask: Tensor | None = None,
) -> Gradients:  # fmt: skip
    dx = x.new_empty(x.shape)
    dupdate = (
        None if update is None or (dropout_mask is None and x.dtype == update.dtype) else update.new_empty(x.shape)
    )
    grad, x, update = flatten_to_rows(grad), flatten_to_rows(x), None if update is None else flatten_to_rows(update)
    (row_count, channels), gpu = x.shape, get_hardware(x.get_device())
    options = get_norm_config(channels, gpu)
    rows_per_program, program_count = divide_rows(row_count, options["BLOCK_T"], 1, STREAMING_PROGRAMS, gpu)
    partial_grads = x.new_empty((program_count, 2 if update_bias is None else 3, channels), dtype=torch.float32)
    launch(
        residual_norm_backward_kernel, (program_count,), grad, x, update, *map(make_contiguous, (update_bias, weight)),
        dropout_mask, dx, dupdate, partial_grads, grad.stride(), x.stride(), get_strides(update),
        row_count, rows_per_program, channels, float(eps), get_dropout_params(dropout_p), **options,
    )  # fmt: skip
    dweight, dbias, *dupdate_bias = partial_grads.sum(0).unbind()
    return dx, dx if dupdate is None else dupdate, dupdate_bias[0] if dupdate_bias else None, dweight, dbias


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, SavedTensors]:
    return residual_norm(x, None, None, weight, bias, eps, 0.0)


def layer_norm_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float,
) -> Gradients:  # fmt: skip
    """One pass over the gradient and x. PyTorch takes one for the input's gradient and one for the parameters'."""
    dx, _, _, dweight, dbias = residual_norm_backward(grad, (), (), x, None, None, weight, bias, eps, 0.0)
    return dx, dweight, dbias
