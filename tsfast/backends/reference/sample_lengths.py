"""Padded batches [B,L,...], in which sample b has `lengths[b]` valid rows. None stands for a batch without padding."""

import torch
from torch import Tensor


def get_row_mask(lengths: Tensor, x: Tensor) -> Tensor:
    """True in the valid rows of `x`, with which it broadcasts. A sample has at least one."""
    is_valid = torch.arange(x.shape[1], device=x.device) < lengths.clamp(min=1)[:, None]
    return is_valid.view(*is_valid.shape, *[1] * (x.dim() - 2))


def zero_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x if lengths is None else torch.where(get_row_mask(lengths, x), x, 0)
