"""What the launchers of the layer ops share. Most see [B,L,C] as a matrix with a row for each step of each sample.

A parameter's gradient is a sum over all rows. Each program writes its own partial gradient, and PyTorch adds them
up, since atomics would make the order of the sum differ from run to run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.config import (
    Options,
    cache_config,
    ceil_div,
    count_warps,
    fit_block,
)
from ..common.device import Hardware

type Gradients = tuple[Tensor | None, ...]
type SavedTensors = Sequence[Any]

STREAMING_PROGRAMS = 4  # per SM, for a kernel whose programs each write a partial gradient


def flatten_to_rows(x: Tensor) -> Tensor:
    """A view, unless the samples are not evenly spaced."""
    return x.reshape(-1, x.shape[-1])


def make_contiguous(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


@cache_config
def get_elementwise_config(channels: int, dtype: torch.dtype, gpu: Hardware) -> Options:
    """For work on single elements: 32 bytes to a thread."""
    block_c = fit_block(channels, 1, 128)
    return {"BLOCK_T": 4096 // dtype.itemsize // block_c, "BLOCK_C": block_c, "num_warps": count_warps(128, gpu)}


def get_resident_rows_per_program(rows: int, block: int, tile_count: int, programs_per_sm: int, gpu: Hardware) -> int:
    """In whole blocks, and such that the programs of all `tile_count` column tiles are resident at once."""
    return ceil_div(rows, max(1, gpu.sm_count * programs_per_sm // tile_count) * block) * block


def divide_rows(rows: int, block: int, tile_count: int, programs_per_sm: int, gpu: Hardware) -> tuple[int, int]:
    """Rows per program, and programs for each of `tile_count` column tiles, at about `programs_per_sm`."""
    rows_per_program = get_resident_rows_per_program(rows, block, tile_count, programs_per_sm, gpu)
    return rows_per_program, ceil_div(rows, rows_per_program)


def sum_partial_grads(partial_grads: Tensor, *shapes: tuple[int, ...]) -> list[Tensor]:
    """The gradients whose partial sums lie side by side in each row of `partial_grads`."""
    flat_grads = partial_grads.sum(0).split_with_sizes([torch.Size(shape).numel() for shape in shapes])
    return [grad.view(shape) for grad, shape in zip(flat_grads, shapes, strict=True)]


def _is_autocast_enabled(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def get_matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype that PyTorch would give to a matmul of `x`."""
    return torch.get_autocast_dtype(x.device.type) if _is_autocast_enabled(x) else x.dtype


def has_matmul_dtypes(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether PyTorch would take these dtypes in one matmul."""
    tensors = [tensor for tensor in (x, *parameters) if tensor is not None]
    if _is_autocast_enabled(x):
        return all(tensor.is_floating_point() for tensor in tensors)
    return all(tensor.dtype == x.dtype for tensor in tensors)


def get_norm_dtype(x: Tensor, total: torch.dtype) -> torch.dtype:
    """The dtype of PyTorch's LayerNorm for an input of dtype `total`. CUDA's autocast lifts it to fp32."""
    return torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else total
