"""Fused gathers over the rows of a table. Neither materialises the gathered rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast import _compat


def gather_sum(table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """out[r] = sum over j of weights[r, j] * table[index[r, j]]."""
    return F.embedding_bag(index, table.detach(), per_sample_weights=weights.detach(), mode="sum")


def gather_dot(rows: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """out[r, j] = <rows[r], table[index[r, j]]>, which is the gradient of `gather_sum` for its weights."""
    fits_csr_pattern = index.shape[1] <= table.shape[0]
    compute_dots = _compat.compute_sampled_dots if rows.is_cpu and fits_csr_pattern else compute_bag_dots
    return compute_dots(rows.detach(), table.detach(), index).view(index.shape)


def compute_bag_dots(rows: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """`gather_dot` for devices that may have no sampled matmul."""
    row_count, bag_size = index.shape
    row_indices = torch.arange(row_count, dtype=index.dtype, device=index.device)
    bag_indices = row_indices[:, None].expand(row_count, bag_size).contiguous().view(-1)
    return _compat.compute_bag_weight_gradients(
        rows, table, index.contiguous().view(-1), row_indices * bag_size, bag_indices
    )
