# mypy: allow-untyped-defs
"""Linear maps, one or several of an input in one matmul, and a convolution's circular padding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..common.config import (
    ceil_div,
)
from ..common.device import get_hardware
from ..common.launcher import launch
from ..common.tiles import get_packed_matrix, get_sample_matrix, load_tile, split_index, store_tile
from .parameter_grads import compute_parameter_grads, should_fuse_parameter_grads
from .rows import (
    Gradients,
    SavedTensors,
    flatten_to_rows,
    get_elementwise_config,
    get_matmul_dtype,
    has_matmul_dtypes,
)


def supports_linear(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> bool:
    """Only where the backward pass gains: PyTorch's own autograd node costs less Python time."""
    if bias is None or weight.shape[1:] != x.shape[-1:] or not (weight.requires_grad and bias.requires_grad):
        return False
    is_fp32 = get_matmul_dtype(x) == x.dtype == weight.dtype == bias.dtype == torch.float32
    return is_fp32 and should_fuse_parameter_grads(x, *weight.shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> tuple[Tensor, SavedTensors]:
    """`F.linear` returns a view for three-dimensional `x`, which callers of an autograd function could not modify."""
    return F.linear(x, weight, bias).detach(), ()


def linear_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool],
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0,
) -> Gradients:  # fmt: skip
    grad = flatten_to_rows(grad)
    dx = (grad @ weight).view(x.shape) if needs_input_grad[0] else None
    return dx, *compute_parameter_grads(grad, flatten_to_rows(x), weight.dtype)


def supports_project_together(x: Tensor, *parameters: Any) -> bool:
    return x.dim() == 3 and has_matmul_dtypes(x, *parameters) and all(w.shape[1] == x.shape[2] for w in parameters[::2])


def project_together(x: Tensor, *parameters: Any) -> tuple[tuple[Tensor, ...], SavedTensors]:
    """Blocks of columns of one matmul. `parameters` holds each projection's weight, then its bias."""
    weights, biases, dtype = parameters[::2], parameters[1::2], get_matmul_dtype(x)
    widths = [weight.shape[0] for weight in weights]
    concatenated = torch.cat([*map(torch.flatten, weights), *biases]).to(dtype)
    weight, bias = concatenated[: -sum(widths)].view(sum(widths), -1), concatenated[-sum(widths) :]
    rows = flatten_to_rows(x.to(dtype))
    return tuple(F.linear(rows, weight, bias).view(*x.shape[:2], -1).split_with_sizes(widths, 2)), (rows, weight)


def _concatenate_blocks(blocks: tuple[Tensor, ...]) -> Tensor:
    """`torch.cat` along channels. It costs nothing where the attention's backward pass wrote into one tensor."""
    first = blocks[0]
    (batch, length, _), channels = first.shape, sum(block.shape[2] for block in blocks)
    strides, offset = (length * channels, channels, 1), first.storage_offset()
    for block in blocks:
        is_adjacent = block.untyped_storage() is first.untyped_storage() and block.storage_offset() == offset
        if not is_adjacent or block.stride()[batch == 1 :] != strides[batch == 1 :]:
            return torch.cat(blocks, 2)
        offset += block.shape[2]
    return first.as_strided((batch, length, channels), strides)


def project_together_backward(
    grads: tuple[Tensor, ...],
    saved_tensors: SavedTensors,
    needs_input_grad: Sequence[bool],
    x: Tensor,
    *parameters: Any,
) -> Gradients:
    (rows, weight), (x_needed, *parameters_needed) = saved_tensors, needs_input_grad
    grad, widths = flatten_to_rows(_concatenate_blocks(grads)), [block.shape[2] for block in grads]
    dx = (grad @ weight).view(x.shape) if x_needed else None
    if not any(parameters_needed):
        return (dx,)
    dweights, dbiases = compute_parameter_grads(grad, rows, parameters[0].dtype)
    pairs = zip(dweights.split_with_sizes(widths), dbiases.split_with_sizes(widths), strict=True)
    return dx, *(gradient for pair in pairs for gradient in pair)


def supports_fork_and_project(x: Tensor, *parameters: Any) -> bool:
    return get_matmul_dtype(x) == x.dtype and supports_project_together(x, *parameters)


def fork_and_project(x: Tensor, *parameters: Any) -> tuple[tuple[Tensor, ...], SavedTensors]:
    projections, saved_tensors = project_together(x, *parameters)
    return (x, *projections), saved_tensors


def fork_and_project_backward(
    grads: tuple[Tensor, ...],
    saved_tensors: SavedTensors,
    needs_input_grad: Sequence[bool],
    x: Tensor,
    *parameters: Any,
) -> Gradients:
    """The matmul accumulates into the first gradient, which saves a pass that would add the two."""
    (_, weight), dx, grad = saved_tensors, grads[0].contiguous(), _concatenate_blocks(grads[1:])
    if needs_input_grad[0]:
        flatten_to_rows(dx).addmm_(flatten_to_rows(grad), weight)
    blocks = tuple(grad.split_with_sizes([block.shape[2] for block in grads[1:]], 2))
    _, *parameter_grads = project_together_backward(
        blocks, saved_tensors, (False, *needs_input_grad[1:]), x, *parameters
    )
    return dx, *parameter_grads


@triton.jit(do_not_specialize=["length", "padding"])
def pad_circular_backward_kernel(
    grad, dx, grad_strides, length, padding, channels, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr
):
    """Each step's own gradient, plus those of its copies at either end."""
    remaining, channel_block = split_index(tl.program_id(0), tl.cdiv(channels, BLOCK_C))
    batch, block = split_index(remaining, tl.cdiv(length, BLOCK_T))
    steps = block * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = channel_block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    grad = get_sample_matrix(grad, grad_strides, batch, length + 2 * padding, channels)
    total = load_tile(grad, steps + padding, columns).to(tl.float32)
    total += load_tile(grad, steps + padding + length, columns).to(tl.float32)
    total += load_tile(grad, steps + padding - length, columns, steps + padding >= length).to(tl.float32)
    store_tile(get_packed_matrix(dx, batch, length, channels), steps, columns, total)


def supports_pad_circular(x: Tensor, padding: int) -> bool:
    return x.dim() == 3 and 0 < padding <= x.shape[1]


def pad_circular(x: Tensor, padding: int) -> tuple[Tensor, SavedTensors]:
    """Circular padding. Left to autograd, its gradient would take five passes over the whole tensor."""
    return torch.cat([x[:, -padding:], x, x[:, :padding]], dim=1), ()


def pad_circular_backward(
    grad: Tensor, saved_tensors: SavedTensors, needs_input_grad: Sequence[bool], x: Tensor, padding: int
) -> tuple[Tensor]:
    (batch, length, channels), dx = x.shape, grad.new_empty(x.shape)
    options = get_elementwise_config(channels, grad.dtype, get_hardware(grad.get_device()))
    grid = (batch * ceil_div(length, options["BLOCK_T"]) * ceil_div(channels, options["BLOCK_C"]),)
    launch(pad_circular_backward_kernel, grid, grad, dx, grad.stride(), length, padding, channels, **options)
    return (dx,)
