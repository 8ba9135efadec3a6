# mypy: allow-untyped-defs
"""A narrow feed-forward block in one kernel: both matmuls, activation, both dropouts, the residual sum and the norm.

Both weights fit on an SM, so the hidden layer never reaches memory. The backward pass computes it again from x,
and sums the gradients of the parameters in registers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import (
    MIN_DOT_SIZE,
    Options,
    cache_config,
    next_power_of_2,
)
from ..common.device import Hardware, get_accurate_dot_precision, get_dot_precision, get_hardware
from ..common.dropout import apply_dropout, get_dropout_params
from ..common.launcher import launch
from ..common.operands import convert_tile, multiply_tiles
from ..common.tiles import get_matrix, get_offset, get_packed_matrix, get_row_range, load_tile, load_vector, store_tile
from .activation import apply_activation
from .norm import differentiate_normalization, normalize_rows, supports_layer_norm
from .rows import (
    Gradients,
    SavedTensors,
    divide_rows,
    flatten_to_rows,
    get_matmul_dtype,
    get_norm_dtype,
    has_matmul_dtypes,
    make_contiguous,
    sum_partial_grads,
)


@triton.jit
def _load_weights(weight1, weight2, c, h, channels, hidden, FORMAT: tl.constexpr):
    """[hidden, channels] and [channels, hidden]."""
    first = load_tile(get_packed_matrix(weight1, 0, hidden, channels), h[:, None], c[None, :])
    second = load_tile(get_packed_matrix(weight2, 0, channels, hidden), c[:, None], h[None, :])
    return convert_tile(first, FORMAT), convert_tile(second, FORMAT)


@triton.jit
def _compute_hidden_layer(inputs, first, bias1, h, hidden, FORMAT: tl.constexpr, ACTIVATION: tl.constexpr):
    """The activations before dropout, and their slopes."""
    sums = multiply_tiles(inputs, tl.trans(first), None, FORMAT) + load_vector(bias1, h[None, :], hidden)
    return apply_activation(tl.where(h[None, :] < hidden, sums, 0.0), ACTIVATION)


@triton.jit
def _add_residual(
    values, activations, second, bias2, seed, dropout_params, rows, columns, channels, hidden, FORMAT: tl.constexpr
):
    """The two masks share their seed, so this one's columns are numbered on from the hidden layer's."""
    update = multiply_tiles(activations, tl.trans(second), None, FORMAT) + load_vector(bias2, columns, channels)
    return values.to(tl.float32) + apply_dropout(update, seed, dropout_params, rows, hidden + columns)


@triton.jit(do_not_specialize=["row_count", "rows_per_program"])
def feed_forward_block_kernel(
    x, weight1, bias1, weight2, bias2, norm_weight, norm_bias, seed, out,
    x_strides, row_count, rows_per_program, channels, hidden, eps, hidden_dropout_params, dropout_params,
    ACTIVATION: tl.constexpr, FORMAT: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    c, h = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_H)
    columns = c[None, :]
    first, second = _load_weights(weight1, weight2, c, h, channels, hidden, FORMAT)
    first_row, last_row = get_row_range(tl.program_id(0), rows_per_program, row_count)
    for start in range(first_row, last_row, BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        values = load_tile(get_matrix(x, x_strides, row_count, channels), rows, columns)
        activations, _ = _compute_hidden_layer(
            convert_tile(values, FORMAT), first, bias1, h, hidden, FORMAT, ACTIVATION
        )
        activations = convert_tile(apply_dropout(activations, seed, hidden_dropout_params, rows, h[None, :]), FORMAT)
        total = _add_residual(
            values, activations, second, bias2, seed, dropout_params, rows, columns, channels, hidden, FORMAT
        )
        if norm_weight is not None:
            normalized, _ = normalize_rows(total, columns, channels, eps)
            total = normalized * load_vector(norm_weight, columns, channels) + load_vector(norm_bias, columns, channels)
        store_tile(get_packed_matrix(out, 0, row_count, channels), rows, columns, total)


@triton.jit(do_not_specialize=["row_count", "rows_per_program"])
def feed_forward_block_backward_kernel(
    grad, x, weight1, bias1, weight2, bias2, norm_weight, seed, dx, partial_grads, grad_strides,
    x_strides, row_count, rows_per_program, channels, hidden, eps, hidden_dropout_params, dropout_params,
    ACTIVATION: tl.constexpr, FORMAT: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr,
    RELOADS_WEIGHTS: tl.constexpr,
):  # fmt: skip
    """A program's row of `partial_grads` holds its sums for both weights, both biases and the norm."""
    c, h = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_H)
    columns = c[None, :]
    first, second = _load_weights(weight1, weight2, c, h, channels, hidden, FORMAT)
    first_grads, second_grads = tl.zeros([BLOCK_H, BLOCK_C], tl.float32), tl.zeros([BLOCK_H, BLOCK_C], tl.float32)
    # These are summed over a tile's rows only at the end, since that takes barriers.
    bias1_grads, bias2_grads = tl.zeros([BLOCK_T, BLOCK_H], tl.float32), tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    gamma_grads, beta_grads = tl.zeros([BLOCK_T, BLOCK_C], tl.float32), tl.zeros([BLOCK_T, BLOCK_C], tl.float32)

    first_row, last_row = get_row_range(tl.program_id(0), rows_per_program, row_count)
    # Hoisted out of the loop, the weights take registers that a program of 4 warps does not have.
    for start in tl.range(first_row, last_row, BLOCK_T, disable_licm=RELOADS_WEIGHTS):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        values = load_tile(get_matrix(x, x_strides, row_count, channels), rows, columns)
        grads = load_tile(get_matrix(grad, grad_strides, row_count, channels), rows, columns).to(tl.float32)
        inputs = convert_tile(values, FORMAT)
        activations, slopes = _compute_hidden_layer(inputs, first, bias1, h, hidden, FORMAT, ACTIVATION)
        activations = convert_tile(apply_dropout(activations, seed, hidden_dropout_params, rows, h[None, :]), FORMAT)
        if norm_weight is not None:
            total = _add_residual(
                values, activations, second, bias2, seed, dropout_params, rows, columns, channels, hidden, FORMAT
            )
            normalized, factor = normalize_rows(total, columns, channels, eps)
            gamma_grads += grads * normalized
            beta_grads += grads
            grads = differentiate_normalization(
                grads * load_vector(norm_weight, columns, channels), normalized, factor, columns, channels
            )

        update_grads = apply_dropout(grads, seed, dropout_params, rows, hidden + columns)
        if bias2 is not None:
            bias2_grads += update_grads
        update_grads = convert_tile(update_grads, FORMAT)
        second_grads = multiply_tiles(tl.trans(activations), update_grads, second_grads, FORMAT)
        sum_grads = (
            apply_dropout(
                multiply_tiles(update_grads, second, None, FORMAT), seed, hidden_dropout_params, rows, h[None, :]
            )
            * slopes
        )
        if bias1 is not None:
            bias1_grads += sum_grads
        sum_grads = convert_tile(sum_grads, FORMAT)
        first_grads = multiply_tiles(tl.trans(sum_grads), inputs, first_grads, FORMAT)
        store_tile(
            get_packed_matrix(dx, 0, row_count, channels),
            rows,
            columns,
            multiply_tiles(sum_grads, first, grads, FORMAT),
        )

    size = channels * hidden
    partial_grads += get_offset(tl.program_id(0), 2 * size + 3 * channels + hidden)
    store_tile(get_packed_matrix(partial_grads, 0, hidden, channels), h[:, None], columns, first_grads)
    store_tile(get_packed_matrix(partial_grads, 1, channels, hidden), columns, h[:, None], second_grads)
    vectors = get_packed_matrix(partial_grads + 2 * size, 0, 3, channels)
    store_tile(vectors, 0, c, tl.sum(bias2_grads, 0))
    store_tile(vectors, 1, c, tl.sum(gamma_grads, 0))
    store_tile(vectors, 2, c, tl.sum(beta_grads, 0))
    tl.store(partial_grads + 2 * size + 3 * channels + h, tl.sum(bias1_grads, 0), h < hidden)


def _get_tile_sizes(channels: int, hidden: int) -> dict[str, int]:
    return {
        "BLOCK_C": max(next_power_of_2(channels), MIN_DOT_SIZE),
        "BLOCK_H": max(next_power_of_2(hidden), MIN_DOT_SIZE),
    }


@cache_config
def fits_one_kernel(channels: int, hidden: int, number_format: str, gpu: Hardware) -> bool:
    """Whether a program has room for a feed-forward block's weights and their gradients. tf32x3 holds two copies."""
    block_c, block_h = _get_tile_sizes(channels, hidden).values()
    max_weight_count = 2048 if number_format == "tf32x3" else 4096
    return gpu.has_tf32 and block_c <= 128 and block_h <= 64 and block_c * block_h <= max_weight_count


@cache_config
def get_forward_config(channels: int, hidden: int, number_format: str, gpu: Hardware) -> Options:
    block_t = MIN_DOT_SIZE if number_format == "tf32x3" else 32
    return {**_get_tile_sizes(channels, hidden), "BLOCK_T": block_t, "num_warps": 4, "num_stages": 2}


@cache_config
def get_backward_config(
    channels: int, hidden: int, number_format: str, gpu: Hardware, has_vector_grads: bool
) -> Options:
    """With 8 warps, half of them repeat the hidden layer's work, and an SM's only program waits at every barrier.

    Hopper has the shared memory for two programs of 4 warps, but not the registers for the gradients of a norm or a
    second bias as well.
    """
    warp_count = 4 if gpu.arch == 90 and number_format != "tf32x3" and not has_vector_grads else 8
    tiles = {**_get_tile_sizes(channels, hidden), "BLOCK_T": MIN_DOT_SIZE}
    return {**tiles, "RELOADS_WEIGHTS": warp_count == 4, "num_warps": warp_count, "num_stages": 2}


def get_resident_program_count(options: Options, gpu: Hardware) -> int:
    """For each SM: as many as its registers hold."""
    return 8 // options["num_warps"]


def _get_operand_format(x: Tensor, weight: Tensor, gpu: Hardware) -> str:
    """A half type, or a precision for fp32. Convolutions and linear maps have separate TF32 switches."""
    dtype = get_matmul_dtype(x)
    if dtype != torch.float32:
        return "fp16" if dtype == torch.float16 else "bf16"
    if weight.dim() == 2:
        precision = get_dot_precision(dtype, gpu)
        return "rounded_tf32" if precision == "tf32" else precision
    allows_tf32 = torch.backends.cudnn.enabled and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return "rounded_tf32" if allows_tf32 and gpu.has_tf32 else get_accurate_dot_precision(dtype, gpu)


def supports_feed_forward_block(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None,
    activation: str, hidden_dropout_p: float, dropout_p: float, norm_weight: Tensor | None, norm_bias: Tensor | None,
    eps: float, seed: Tensor | None = None,
) -> bool:  # fmt: skip
    channels, hidden, gpu = x.shape[-1], weight1.shape[0], get_hardware(x.get_device())
    return (
        fits_one_kernel(channels, hidden, _get_operand_format(x, weight1, gpu), gpu)
        and weight1.shape[1:] in ((channels,), (channels, 1))
        and weight2.shape in ((channels, hidden), (channels, hidden, 1))
        and has_matmul_dtypes(x, weight1, bias1, weight2, bias2)
        and (norm_weight is None or supports_layer_norm(x, norm_weight, norm_bias, eps))
    )


def _plan_launch(
    x: Tensor, weight1: Tensor, activation: str, hidden_dropout_p: float, dropout_p: float, eps: float,
    get_config: Callable[..., Options],
) -> tuple[int, tuple[Any, ...], Options]:  # fmt: skip
    """The number of programs, the arguments that both kernels end with, and their options."""
    (row_count, channels), hidden, gpu = x.shape, weight1.shape[0], get_hardware(x.get_device())
    number_format = _get_operand_format(x, weight1, gpu)
    options = get_config(channels, hidden, number_format, gpu)
    programs_per_sm = get_resident_program_count(options, gpu)
    rows_per_program, program_count = divide_rows(row_count, options["BLOCK_T"], 1, programs_per_sm, gpu)
    sizes = (x.stride(), row_count, rows_per_program, channels, hidden)
    dropout_params = (get_dropout_params(hidden_dropout_p), get_dropout_params(dropout_p))
    return program_count, (*sizes, float(eps), *dropout_params, activation, number_format), options


def feed_forward_block(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None,
    activation: str, hidden_dropout_p: float, dropout_p: float, norm_weight: Tensor | None, norm_bias: Tensor | None,
    eps: float, seed: Tensor | None = None,
) -> tuple[Tensor, SavedTensors]:  # fmt: skip
    """x + dropout(second(dropout(activation(first(x))))), then a LayerNorm if it has a weight."""
    dtype = torch.promote_types(x.dtype, get_matmul_dtype(x))
    out, x = x.new_empty(x.shape, dtype=dtype if norm_weight is None else get_norm_dtype(x, dtype)), flatten_to_rows(x)
    program_count, remaining, options = _plan_launch(
        x, weight1, activation, hidden_dropout_p, dropout_p, eps, get_forward_config
    )
    parameters = map(make_contiguous, (weight1, bias1, weight2, bias2, norm_weight, norm_bias))
    launch(feed_forward_block_kernel, (program_count,), x, *parameters, seed, out, *remaining, **options)
    return out, ()


def feed_forward_block_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None,
    activation: str, hidden_dropout_p: float, dropout_p: float, norm_weight: Tensor | None, norm_bias: Tensor | None,
    eps: float, seed: Tensor | None = None,
) -> Gradients:  # fmt: skip
    dx, grad, x = x.new_empty(x.shape), flatten_to_rows(grad), flatten_to_rows(x)
    get_config = functools.partial(get_backward_config, has_vector_grads=norm_weight is not None or bias2 is not None)
    program_count, remaining, options = _plan_launch(
        x, weight1, activation, hidden_dropout_p, dropout_p, eps, get_config
    )
    hidden, channels = weight1.shape[:2]
    partial_grads = x.new_empty((program_count, 2 * channels * hidden + 3 * channels + hidden), dtype=torch.float32)
    parameters = map(make_contiguous, (weight1, bias1, weight2, bias2, norm_weight))
    launch(
        feed_forward_block_backward_kernel, (program_count,), grad, x, *parameters, seed, dx, partial_grads,
        grad.stride(), *remaining, **options,
    )  # fmt: skip
    shapes = weight1.shape, weight2.shape, (channels,), (channels,), (channels,), (hidden,)
    dweight1, dweight2, dbias2, dnorm_weight, dnorm_bias, dbias1 = sum_partial_grads(partial_grads, *shapes)
    return dx, dweight1, dbias1, dweight2, dbias2, None, None, None, dnorm_weight, dnorm_bias
