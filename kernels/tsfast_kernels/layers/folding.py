# mypy: allow-untyped-defs
"""Compose two linear maps, weight and bias, in one launch each way.

The stock code has no such matmul, so it never uses TF32, nor half precision under autocast.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import Options, cache_config, ceil_div
from ..common.device import Hardware, get_accurate_dot_precision, get_hardware
from ..common.launcher import launch
from ..common.tiles import Matrix, get_matrix, load_tile, load_vector, split_index, store_tile
from .rows import Gradients, SavedTensors, make_contiguous


@triton.jit
def _transpose_matrix(x):
    return Matrix(x.pointer, x.column_stride, x.row_stride, x.column_count, x.row_count)


@triton.jit
def _multiply_tile(left, right, tile_index, PRECISION: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    """One tile of `left @ right`, with its rows and columns."""
    row_block, column_block = split_index(tile_index, tl.cdiv(right.column_count, BLOCK))
    rows = row_block * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = column_block * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, left.column_count, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left_tile, right_tile = load_tile(left, rows, k[None, :]), load_tile(right, k[:, None], columns)
        total = tl.dot(left_tile.to(tl.float32), right_tile.to(tl.float32), total, input_precision=PRECISION)
    return total, rows, columns


@triton.jit
def _multiply_vector(left, vector, zero_weighted, rows, BLOCK_K: tl.constexpr):
    """Some rows of `left @ (vector + 0 * zero_weighted)`."""
    terms = tl.zeros([rows.shape[0], BLOCK_K], tl.float32)
    for start in range(0, left.column_count, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        factors = load_vector(vector, k, left.column_count) + 0.0 * load_vector(zero_weighted, k, left.column_count)
        terms += load_tile(left, rows, k).to(tl.float32) * factors
    return tl.sum(terms, 1, keep_dims=True)


@triton.jit(do_not_specialize=["tile_count"])
def compose_kernel(
    outer, weight, bias, shift, unused_parameter, new_weight, new_bias, outer_strides, weight_strides,
    height, depth, width, tile_count, scale, PRECISION: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The first `tile_count` programs write `new_weight`, and the others `new_bias`."""
    program, left = tl.program_id(0), get_matrix(outer, outer_strides, height, depth)
    if program < tile_count:
        right = get_matrix(weight, weight_strides, depth, width)
        tile, rows, columns = _multiply_tile(left, right, program, PRECISION, BLOCK, BLOCK_K)
        store_tile(Matrix(new_weight, width, 1, height, width), rows, columns, tile * scale)
    else:
        indices = (program - tile_count) * BLOCK + tl.arange(0, BLOCK)[:, None]
        values = _multiply_vector(left, bias, unused_parameter, indices, 2 * BLOCK_K) * scale
        tl.store(new_bias + indices, values + load_vector(shift, indices, height), indices < height)


@triton.jit(do_not_specialize=["outer_tile_count", "tile_count"])
def compose_backward_kernel(
    grad_weight, grad_bias, outer, weight, bias, douter, dweight, dbias, dunused, grad_strides, outer_strides,
    weight_strides, douter_strides, height, depth, width, outer_tile_count, tile_count, scale,
    PRECISION: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Programs write `douter` up to `outer_tile_count`, `dweight` up to `tile_count`, and then the vectors."""
    program, grad = tl.program_id(0), get_matrix(grad_weight, grad_strides, height, width)
    outer_transposed = _transpose_matrix(get_matrix(outer, outer_strides, height, depth))
    if program < outer_tile_count:
        weight_transposed = _transpose_matrix(get_matrix(weight, weight_strides, depth, width))
        tile, rows, columns = _multiply_tile(grad, weight_transposed, program, PRECISION, BLOCK, BLOCK_K)
        tile += load_vector(grad_bias, rows, height) * load_vector(bias, columns, depth)
        store_tile(get_matrix(douter, douter_strides, height, depth), rows, columns, tile * scale)
    elif program < tile_count:
        tile, rows, columns = _multiply_tile(
            outer_transposed, grad, program - outer_tile_count, PRECISION, BLOCK, BLOCK_K
        )
        store_tile(Matrix(dweight, width, 1, depth, width), rows, columns, tile * scale)
    else:
        indices = (program - tile_count) * BLOCK + tl.arange(0, BLOCK)[:, None]
        values = _multiply_vector(outer_transposed, grad_bias, None, indices, 2 * BLOCK_K)
        tl.store(dbias + indices, values * scale, indices < depth)
        if dunused is not None:
            tl.store(dunused + indices, 0.0, indices < depth)


@cache_config
def get_compose_config(height: int, width: int, gpu: Hardware) -> Options:
    """Weights are small, so small tiles are needed to occupy the SMs."""
    block = 64 if height * width >= 64 * 64 * gpu.sm_count and gpu.has_tf32 else 32
    return {"BLOCK": block, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3 if gpu.has_tf32 else 2}


def supports_compose(
    outer: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, unused_parameter: Tensor | None, scale: float
) -> bool:
    return outer.shape[1] == weight.shape[0] and (unused_parameter is None or unused_parameter.shape == bias.shape)


def compose(
    outer: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, unused_parameter: Tensor | None, scale: float
) -> tuple[tuple[Tensor, Tensor], SavedTensors]:
    """The weight and bias of the map x -> scale * outer (weight x + bias) + shift."""
    (height, depth), width, gpu = outer.shape, weight.shape[1], get_hardware(outer.get_device())
    new_weight, new_bias = weight.new_empty((height, width)), weight.new_empty(height)
    options = get_compose_config(height, width, gpu)
    row_block_count = ceil_div(height, options["BLOCK"])
    tile_count = row_block_count * ceil_div(width, options["BLOCK"])
    launch(
        compose_kernel, (tile_count + row_block_count,), outer, weight, make_contiguous(bias), make_contiguous(shift),
        make_contiguous(unused_parameter),
        new_weight, new_bias, outer.stride(), weight.stride(), height, depth, width, tile_count, float(scale),
        get_accurate_dot_precision(torch.float32, gpu), **options,
    )  # fmt: skip
    return (new_weight, new_bias), ()


def compose_backward(
    grads: tuple[Tensor, Tensor], saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    outer: Tensor, weight: Tensor, bias: Tensor, shift: Tensor | None, unused_parameter: Tensor | None, scale: float,
) -> Gradients:  # fmt: skip
    (grad_weight, grad_bias), (height, depth), width = grads, outer.shape, weight.shape[1]
    gpu = get_hardware(outer.get_device())
    # Laid out like `outer`, which may be a parameter's transpose, so that autograd need not copy it.
    douter, dweight, dbias = torch.empty_like(outer), weight.new_empty(weight.shape), bias.new_empty(depth)
    dunused = None if unused_parameter is None else unused_parameter.new_empty(depth)
    options = get_compose_config(height, width, gpu)
    depth_block_count = ceil_div(depth, options["BLOCK"])
    outer_tile_count = depth_block_count * ceil_div(height, options["BLOCK"])
    tile_count = outer_tile_count + depth_block_count * ceil_div(width, options["BLOCK"])
    launch(
        compose_backward_kernel, (tile_count + depth_block_count,), grad_weight, make_contiguous(grad_bias), outer,
        weight,
        make_contiguous(bias), douter, dweight, dbias, dunused, grad_weight.stride(), outer.stride(), weight.stride(),
        douter.stride(), height, depth, width, outer_tile_count, tile_count, float(scale),
        get_accurate_dot_precision(torch.float32, gpu), **options,
    )  # fmt: skip
    return douter, dweight, dbias, grad_bias, dunused
