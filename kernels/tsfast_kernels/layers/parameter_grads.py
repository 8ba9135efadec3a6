# mypy: allow-untyped-defs
"""The gradients of a linear map's weight and bias in one pass over the output's gradient.

PyTorch reads that gradient twice, for a matmul and for a sum. The kernel sums each tile that it loads for the matmul,
and multiplies on tensor cores with fp32 accuracy. Programs divide the rows, and one sum adds their partial gradients.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import Options, cache_config, ceil_div
from ..common.device import Hardware, get_dot_precision, get_hardware, get_operand_format
from ..common.launcher import launch
from ..common.operands import convert_operand, multiply_operands, transpose_operand
from ..common.tiles import get_matrix, get_offset, get_packed_matrix, get_row_range, load_tile, split_index, store_tile
from .rows import divide_rows, sum_partial_grads

MIN_CHANNELS = 128  # one tile
MIN_ROWS = 1024
# Elsewhere, six bf16 matmuls on tensor cores have a lower peak rate than one fp32 matmul on CUDA cores.
_ARCHITECTURES = (80, 90)


@triton.jit(do_not_specialize=["row_count", "rows_per_program"])
def parameter_grads_kernel(
    grad, x, partial_grads, grad_strides, x_strides, row_count, rows_per_program, output_count, input_count,
    FORMAT: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    remaining, input_block = split_index(tl.program_id(0), tl.cdiv(input_count, BLOCK_C))
    row_group, output_block = split_index(remaining, tl.cdiv(output_count, BLOCK_O))
    outputs = output_block * BLOCK_O + tl.arange(0, BLOCK_O)
    inputs = input_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    weight_grads, bias_grads = tl.zeros([BLOCK_O, BLOCK_C], tl.float32), tl.zeros([BLOCK_T, BLOCK_O], tl.float32)
    first, last = get_row_range(row_group, rows_per_program, row_count)
    for start in range(first, last, BLOCK_T):
        rows = start + tl.arange(0, BLOCK_T)[:, None]
        grads = load_tile(get_matrix(grad, grad_strides, row_count, output_count), rows, outputs[None, :])
        values = load_tile(get_matrix(x, x_strides, row_count, input_count), rows, inputs)
        bias_grads += grads
        left = transpose_operand(convert_operand(grads, FORMAT))
        weight_grads = multiply_operands(left, convert_operand(values, FORMAT), FORMAT, weight_grads)
    partial_grads += get_offset(row_group, output_count * (input_count + 1))
    store_tile(get_packed_matrix(partial_grads, 0, output_count, input_count), outputs[:, None], inputs, weight_grads)
    if input_block == 0:
        tl.store(partial_grads + output_count * input_count + outputs, tl.sum(bias_grads, 0), outputs < output_count)


@cache_config
def get_parameter_grads_config(gpu: Hardware) -> Options:
    """The largest tile whose accumulator and whose sum for one step both fit in registers."""
    return {"BLOCK_T": 32, "BLOCK_O": 128, "BLOCK_C": 128 if gpu.arch == 90 else 64, "num_warps": 8, "num_stages": 3}


def should_fuse_parameter_grads(x: Tensor, output_count: int, input_count: int) -> bool:
    """For fp32 without TF32, which cuBLAS runs on CUDA cores, and for sizes that fill the tiles with vector loads."""
    fills_tiles = min(output_count, input_count) >= MIN_CHANNELS and x.numel() >= MIN_ROWS * input_count
    if x.dtype != torch.float32 or not fills_tiles or output_count % 16 or input_count % 16:
        return False
    gpu = get_hardware(x.get_device())
    return gpu.arch in _ARCHITECTURES and get_dot_precision(x.dtype, gpu) != "tf32"


def compute_parameter_grads(grad: Tensor, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """`grad.T @ x` and `grad.sum(0)` in `dtype`, for two matrices with the same rows."""
    (row_count, output_count), input_count = grad.shape, x.shape[1]
    if not should_fuse_parameter_grads(x, output_count, input_count):
        return [(grad.T @ x).to(dtype), grad.sum(0, dtype=dtype)]
    gpu = get_hardware(x.get_device())
    options = get_parameter_grads_config(gpu)
    tile_count = ceil_div(output_count, options["BLOCK_O"]) * ceil_div(input_count, options["BLOCK_C"])
    rows_per_program, row_group_count = divide_rows(row_count, options["BLOCK_T"], tile_count, 1, gpu)
    partial_grads = x.new_empty((row_group_count, output_count * (input_count + 1)))
    launch(
        parameter_grads_kernel, (row_group_count * tile_count,), grad, x, partial_grads, grad.stride(), x.stride(),
        row_count, rows_per_program, output_count, input_count, get_operand_format(x.dtype, gpu), **options,
    )  # fmt: skip
    return sum_partial_grads(partial_grads, (output_count, input_count), (output_count,))
