# mypy: allow-untyped-defs
"""Batch norm's affine map, max pooling and ELU in one pass. Window j holds the steps 2j - 1, 2j and 2j + 1.

The forward pass saves which of the three is the maximum. The backward pass runs twice over pairs of steps:
first for batch norm's two sums, which are also the gradients of its parameters, and then for dx, which depends on them.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import Options, cache_config, ceil_div, count_warps, fit_block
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
from .rows import STREAMING_PROGRAMS, Gradients, SavedTensors, divide_rows, make_contiguous


@triton.jit
def _load_norm_parameters(mean, variance, weight, bias, columns, channels, eps):
    factor = tl.rsqrt(load_vector(variance, columns, channels) + eps)
    gamma, shift = load_vector(weight, columns, channels), load_vector(bias, columns, channels)
    return load_vector(mean, columns, channels), factor, gamma, shift


@triton.jit
def _load_normalized(x, norm, steps, columns, mask):
    """The values with unit variance, and after the affine map."""
    mean, factor, gamma, shift = norm
    normalized = (load_tile(x, steps, columns, mask).to(tl.float32) - mean) * factor
    return normalized, normalized * gamma + shift


@triton.jit(do_not_specialize=["window_count", "length"])
def batch_norm_elu_max_pool_kernel(
    x, mean, variance, weight, bias, out, argmax_offsets, x_strides, window_count, length, channels, eps,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    block, channel_block = split_index(tl.program_id(0), tl.cdiv(channels, BLOCK_C))
    windows = block * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    batch, window = split_index(windows, tl.cdiv(length, 2))
    x = get_sample_matrix(x, x_strides, batch, length, channels)
    norm = _load_norm_parameters(mean, variance, weight, bias, columns, channels, eps)

    best = tl.full([BLOCK_T, BLOCK_C], -float("inf"), tl.float32)
    argmax_offset = tl.full([BLOCK_T, BLOCK_C], 1, tl.int32)
    for window_offset in tl.static_range(3):
        steps = 2 * window - 1 + window_offset
        is_valid = (windows < window_count) & (steps >= 0) & (steps < length)
        _, values = _load_normalized(x, norm, steps, columns, is_valid)
        better = is_valid & ((values > best) | (values != values))  # as in PyTorch: the first of equals, and any NaN
        best, argmax_offset = tl.where(better, values, best), tl.where(better, window_offset, argmax_offset)
    store_tile(
        get_packed_matrix(out, 0, window_count, channels), windows, columns, tl.where(best > 0, best, tl.exp(best) - 1)
    )
    store_tile(get_packed_matrix(argmax_offsets, 0, window_count, channels), windows, columns, argmax_offset)


@triton.jit
def _load_selected_grads(grad, argmax_offsets, window, columns, is_valid, WINDOW_OFFSET: tl.constexpr):
    """The gradient of each window whose maximum was at `WINDOW_OFFSET`."""
    return tl.where(
        load_tile(argmax_offsets, window, columns, is_valid) == WINDOW_OFFSET,
        load_tile(grad, window, columns, is_valid).to(tl.float32),
        0.0,
    )


@triton.jit(do_not_specialize=["window_count", "length", "rows_per_program"])
def batch_norm_elu_max_pool_backward_kernel(
    grad, x, argmax_offsets, mean, variance, weight, bias, partial_grads, sums, dx, grad_strides, x_strides,
    window_count, length, rows_per_program, channels, eps, sum_scale, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Writes `partial_grads` of the two sums, or `dx`. `sums` is None in eval mode, with constant statistics."""
    row_group, channel_block = split_index(tl.program_id(0), tl.cdiv(channels, BLOCK_C))
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    norm = _load_norm_parameters(mean, variance, weight, bias, columns, channels, eps)
    _, factor, gamma, _ = norm
    mean_projection = load_vector(sums, columns, channels) * sum_scale
    mean_grad = load_vector(sums, channels + columns, 2 * channels) * sum_scale
    pooled_length = tl.cdiv(length, 2)

    weight_grads = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    bias_grads = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    first, last = get_row_range(row_group, rows_per_program, window_count)
    for start in range(first, last, BLOCK_T):
        windows = start + tl.arange(0, BLOCK_T)[:, None]
        batch, window = split_index(windows, pooled_length)
        is_valid = windows < window_count
        grad_output = get_sample_matrix(grad, grad_strides, batch, pooled_length, channels)
        selections = get_packed_matrix(argmax_offsets, batch, pooled_length, channels)
        for odd in tl.static_range(2):
            steps = 2 * window + odd
            grads = _load_selected_grads(grad_output, selections, window, columns, is_valid, 1 + odd)
            if odd:  # an odd step also opens the next window
                grads += _load_selected_grads(grad_output, selections, window + 1, columns, is_valid, 0)
            normalized, values = _load_normalized(
                get_sample_matrix(x, x_strides, batch, length, channels), norm, steps, columns, is_valid
            )
            grads *= tl.where(values > 0, 1.0, tl.exp(values))
            if dx is None:
                weight_grads += grads * normalized
                bias_grads += grads
            else:
                if sums is not None:
                    grads -= mean_grad + normalized * mean_projection
                store_tile(
                    get_packed_matrix(dx, batch, length, channels), steps, columns, grads * (factor * gamma), is_valid
                )
    if dx is None:
        partial_grad = get_packed_matrix(partial_grads, row_group, 2, channels)
        store_tile(partial_grad, 0, columns, tl.sum(weight_grads, 0, keep_dims=True))
        store_tile(partial_grad, 1, columns, tl.sum(bias_grads, 0, keep_dims=True))


@cache_config
def get_pooling_config(channels: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    block_c = fit_block(channels, 1, 128)
    return {"BLOCK_T": 1024 // block_c, "BLOCK_C": block_c, "num_warps": count_warps(128, gpu)}


def supports_batch_norm_elu_max_pool(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float, training: bool
) -> bool:
    return mean.shape == variance.shape == weight.shape == bias.shape == x.shape[2:]


def batch_norm_elu_max_pool(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float, training: bool
) -> tuple[Tensor, SavedTensors]:
    """[B,L,C] to [B,ceil(L/2),C]. In training, `mean` and `variance` are those of x."""
    batch, length, channels = x.shape
    out = x.new_empty((batch, ceil_div(length, 2), channels))
    argmax_offsets, window_count = out.new_empty(out.shape, dtype=torch.int8), batch * out.shape[1]
    options = get_pooling_config(channels, x.dtype, get_hardware(x.get_device()))
    launch(
        batch_norm_elu_max_pool_kernel,
        (ceil_div(window_count, options["BLOCK_T"]) * ceil_div(channels, options["BLOCK_C"]),),
        x, *map(make_contiguous, (mean, variance, weight, bias)), out, argmax_offsets,
        x.stride(), window_count, length, channels, float(eps), **options,
    )  # fmt: skip
    return out, (argmax_offsets,)


def batch_norm_elu_max_pool_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float, training: bool,
) -> Gradients:  # fmt: skip
    (batch, length, channels), gpu = x.shape, get_hardware(x.get_device())
    options = get_pooling_config(channels, x.dtype, gpu)
    window_count, channel_block_count = batch * grad.shape[1], ceil_div(channels, options["BLOCK_C"])
    rows_per_program, row_group_count = divide_rows(
        window_count, options["BLOCK_T"], channel_block_count, STREAMING_PROGRAMS, gpu
    )

    norm = [make_contiguous(row_group) for row_group in (mean, variance, weight, bias)]

    def launch_pass(partial_grads: Tensor | None, sums: Tensor | None, dx: Tensor | None) -> None:
        launch(
            batch_norm_elu_max_pool_backward_kernel, (row_group_count * channel_block_count,), grad, x, *saved_tensors,
            *norm, partial_grads, sums, dx, grad.stride(), x.stride(), window_count, length, rows_per_program, channels,
            float(eps), 1 / (batch * length), **options,
        )  # fmt: skip

    partial_grads, dx = x.new_empty((row_group_count, 2, channels), dtype=torch.float32), x.new_empty(x.shape)
    launch_pass(partial_grads, None, None)
    sums = partial_grads.sum(0)
    launch_pass(None, sums if training else None, dx)
    return dx, None, None, *sums.unbind()
