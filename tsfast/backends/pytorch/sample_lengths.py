"""Padded batches [B,L,...], in which sample b has `lengths[b]` valid rows. None stands for a batch without padding."""

import torch
from torch import Tensor

from tsfast.backends.reference.sample_lengths import get_row_mask


def zero_padding_(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Zero the padding in place. A CPU writes whole rows by index, which is faster than a masked pass over `x`."""
    if lengths is None:
        return x
    is_padding = ~get_row_mask(lengths, x)
    if not (x.is_cpu and x.is_contiguous()):
        return x.masked_fill_(is_padding, 0)
    x.flatten(0, 1).index_fill_(0, is_padding.flatten().nonzero()[:, 0], 0)
    return x


def zero_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """A copy of `x` with zeros in its padding, or `x` itself if it is known to have none."""
    if lengths is None or (x.is_cpu and lengths.min() >= x.shape[1]):
        return x
    return zero_padding_(x.clone(memory_format=torch.contiguous_format), lengths)
