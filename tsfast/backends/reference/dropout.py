"""Dropout. The kernels store no mask: they hash it from a seed, a row and a column, as `get_dropout_mask` does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.precision import upcast_half

LOW_32_BITS = 0xFFFFFFFF


def mix_bits(x: Tensor) -> Tensor:
    """A 32-bit integer hash whose products stay within int64, so that every device gives the same result."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & LOW_32_BITS
    return x ^ (x >> 16)


def get_dropout_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def draw_seed(device: torch.device | str) -> Tensor:
    """The seed of a mask. It stays on the device, so each replay of a CUDA graph gets a new one."""
    return torch.randint(1 << 62, (), device=device)


def draw_dropout_mask(like: Tensor, shape: tuple[int, ...], dropout_p: float) -> Tensor:
    """True for the elements that are kept."""
    return torch.rand(shape, device=like.device) >= dropout_p


def get_dropout_mask(dropout_mask: Tensor, like: Tensor, dropout_scale: float, first_column: int = 0) -> Tensor:
    """`mask_or_seed` if it is a mask. If it is a seed, the mask that it hashes to, in the shape of `like`."""
    if dropout_mask.dtype == torch.bool:
        return dropout_mask
    rows = torch.arange(like.shape[:-1].numel(), device=like.device).view(*like.shape[:-1], 1)
    columns = torch.arange(first_column, first_column + like.shape[-1], device=like.device)
    bits = mix_bits(
        mix_bits((rows + dropout_mask) & LOW_32_BITS) ^ mix_bits((columns + (dropout_mask >> 32)) & LOW_32_BITS)
    )
    return (bits >> 8) < (round(2**24 / dropout_scale) if dropout_scale else 0)


def apply_dropout(x: Tensor, dropout_p: float, dropout_mask: Tensor | None = None) -> Tensor:
    """Training-mode dropout. `dropout_mask` is a mask or the seed of one, or None to draw one now."""
    return apply_offset_dropout(x, dropout_p, dropout_mask, 0)


def apply_offset_dropout(x: Tensor, dropout_p: float, seed: Tensor | None, first_column: int) -> Tensor:
    """Columns are numbered from `first_column`: two masks from one seed are independent where their columns differ."""
    if dropout_p == 0:
        return x
    if seed is None:
        return F.dropout(x, dropout_p)
    scale = get_dropout_scale(dropout_p)
    return (upcast_half(x) * get_dropout_mask(seed, x, scale, first_column) * scale).to(x.dtype)
