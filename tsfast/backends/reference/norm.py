"""The two models' normalisations of [B,L,C]."""

import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.dropout import apply_dropout


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """LayerNorm over channels."""
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def residual_norm(
    x: Tensor, update: Tensor, update_bias: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float,
    dropout_p: float, dropout_mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """LayerNorm over channels of x + dropout(update + update_bias)."""
    update = update if update_bias is None else update + update_bias.to(update.dtype)
    return layer_norm(x + apply_dropout(update, dropout_p, dropout_mask), weight, bias, eps)


def subtract_time_mean(x: Tensor) -> Tensor:
    return x - x.mean(1, keepdim=True)


def seasonal_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """LayerNorm over channels, minus its own mean over time."""
    return subtract_time_mean(layer_norm(x, weight, bias, eps))
