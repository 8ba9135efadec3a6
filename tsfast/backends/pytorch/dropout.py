"""Dropout with bool masks, which a CPU draws in bulk."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tsfast.backends.derivatives import Gradients, SavedTensors
from tsfast.backends.pytorch import thresholds
from tsfast.backends.pytorch.chunks import allocate_result, is_eager_on_cpu, map_batch
from tsfast.backends.reference.dropout import draw_seed, get_dropout_scale

_BYTES_PER_DRAW = 1 << 19  # so that they are still in cache when they are compared


def draw_in_bulk(seed: Tensor, shape: list[int], dropout_p: float) -> Tensor:
    """One random byte for each element, where `bernoulli_` spends a whole Mersenne Twister draw.

    Bytes give `dropout_p` rounded down to 256ths. A Poisson process over the elements drops the remainder.
    """
    dropout_mask, generator = allocate_result(seed, shape, torch.bool), np.random.Generator(np.random.SFC64(int(seed)))
    elements, threshold = dropout_mask.view(-1).numpy(), int(dropout_p * 256)
    for start in range(0, len(elements), _BYTES_PER_DRAW):
        part = elements[start : start + _BYTES_PER_DRAW]
        draws = generator.bit_generator.random_raw(-(-len(part) // 8)).view(np.uint8)[: len(part)]
        np.greater_equal(draws, threshold, out=part)
    hits_per_element = math.log((1 - threshold / 256) / (1 - dropout_p))
    elements[generator.integers(len(elements), size=generator.poisson(hits_per_element * len(elements)))] = False
    return dropout_mask


def allocate_mask(seed: Tensor, shape: list[int], dropout_p: float) -> Tensor:
    return seed.new_empty(shape, dtype=torch.bool)


def supports_bulk_draw(dropout_p: float) -> bool:
    return dropout_p < 255 / 256


def draw_dropout_mask(like: Tensor, shape: Sequence[int], dropout_p: float) -> Tensor:
    """For an eager call. Seeds come from PyTorch's generator, so `manual_seed` and checkpointing reproduce the mask."""
    if supports_bulk_draw(dropout_p) and is_eager_on_cpu(like) and math.prod(shape) >= max(1, thresholds.MIN_BULK_DRAW):
        return draw_in_bulk(draw_seed("cpu"), list(shape), dropout_p)
    return like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - dropout_p)


def add_with_dropout(
    x: Tensor, update: Tensor, dropout_mask: Tensor | None, scale: float, out: Tensor | None = None
) -> Tensor:
    """x + dropout(update), with a mask that is already drawn."""
    if dropout_mask is None:
        return torch.add(x, update, out=out)
    return torch.addcmul(
        x, update, dropout_mask.view(torch.uint8), value=scale, out=out
    )  # bytes convert faster than bools


def apply_mask(x: Tensor, dropout_mask: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
    return add_with_dropout(x.new_zeros(()), x, dropout_mask, scale, out)


def multiply_by_mask(x: Tensor, dropout_mask: Tensor | None, dropout_p: float) -> Tensor:
    """Dropout with a given mask, in differentiable calls that a compiler can fuse."""
    return x if dropout_mask is None else x * dropout_mask * get_dropout_scale(dropout_p)


def supports_dropout(x: Tensor, dropout_p: float, dropout_mask: Tensor | None = None) -> bool:
    return is_eager_on_cpu(x) and x.numel() >= max(1, thresholds.MIN_BULK_DRAW)


def dropout(x: Tensor, dropout_p: float, dropout_mask: Tensor | None = None) -> tuple[Tensor, SavedTensors]:
    def write_chunk(x: Tensor, dropout_mask: Tensor, out: Tensor) -> None:
        apply_mask(x, dropout_mask, get_dropout_scale(dropout_p), out)

    out = allocate_result(x, x.shape)
    map_batch(write_chunk, x, dropout_mask, out)
    return out, ()


def dropout_backward(
    grad: Tensor,
    saved_tensors: SavedTensors,
    needs_input_grad: Sequence[bool],
    x: Tensor,
    dropout_p: float,
    dropout_mask: Tensor | None = None,
) -> Gradients:
    return (dropout(grad, dropout_p, dropout_mask)[0],)
