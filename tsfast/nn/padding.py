"""Padded batches [B,L,C], in which sample b has `lengths[b]` valid steps followed by padding that may hold NaN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast.ops.pooling import BatchNorm
from tsfast.ops.validation import check_lengths, get_padding_mask


def get_length_keywords(lengths: Tensor | None, key_lengths: Tensor | None = None) -> dict[str, Tensor]:
    """The keyword arguments that are not None, so that a child without them still serves unpadded batches."""
    keywords = {} if lengths is None else {"lengths": lengths}
    return keywords if key_lengths is None else {**keywords, "key_lengths": key_lengths}


def fill_padding(x: Tensor, lengths: Tensor | None, value: float = 0, name: str = "lengths") -> Tensor:
    """`x` [B,L,C] with `value` in its padding, which gets a zero gradient. Errors call `lengths` by `name`."""
    if lengths is None:
        return x
    is_padding = get_padding_mask(check_lengths(name, lengths, x), x.shape[1])
    return torch.where(is_padding.unsqueeze(2), value, x)


def pad_circular_by_length(x: Tensor, lengths: Tensor, padding: int) -> Tensor:
    """[B, L + 2 * `padding`, C]: each sample's valid steps repeated periodically, from step `-padding` onwards."""
    batch_size, length, _ = x.shape
    periods = check_lengths("lengths", lengths, x).clamp(1, length).unsqueeze(1)
    steps = torch.arange(-padding, length + padding, device=x.device) % periods
    first_rows = torch.arange(batch_size, device=x.device).unsqueeze(1) * length
    rows = x.flatten(0, 1).index_select(0, (first_rows + steps).flatten())
    return rows.view(*steps.shape, x.shape[2])


def batch_norm_by_length(x: Tensor, lengths: Tensor, norm: BatchNorm) -> Tensor:
    """Batch norm over the channels of `x`, with statistics of the valid steps only. The padding stays finite."""
    if not norm.training:
        return F.batch_norm(fill_padding(x, lengths).flatten(0, 1), *norm).view(x.shape)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    step_count = lengths.sum().to(wide.dtype)
    mean = fill_padding(wide, lengths).sum((0, 1)) / step_count
    centered = fill_padding(wide - mean, lengths)
    variance = centered.square().sum((0, 1)) / step_count
    unbiased_variance = variance.detach() * (step_count / (step_count - 1).clamp(min=1))
    for running, current in ((norm.running_mean, mean.detach()), (norm.running_var, unbiased_variance)):
        running.lerp_(current.to(running.dtype), norm.momentum)
    return torch.addcmul(norm.bias, centered, norm.weight * (variance + norm.eps).rsqrt()).to(x.dtype)
