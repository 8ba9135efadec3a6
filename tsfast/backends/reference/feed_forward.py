"""The feed-forward block of a layer: two projections, each [O,C] or [O,C,1], with an activation between them."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from tsfast.backends.reference.dropout import apply_dropout, apply_offset_dropout
from tsfast.backends.reference.projection import project

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


def activate(x: Tensor, bias: Tensor | None, activation: str, dropout_p: float, seed: Tensor | None = None) -> Tensor:
    """dropout(activation(x + bias))."""
    return apply_dropout(ACTIVATIONS[activation](x if bias is None else x + bias.to(x.dtype)), dropout_p, seed)


def feed_forward_update(
    x: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: str,
    hidden_dropout_p: float,
    dropout_mask: Tensor | None = None,
) -> Tensor:
    return project(
        activate(project(x, weight1, bias1), None, activation, hidden_dropout_p, dropout_mask), weight2, bias2
    )


def feed_forward_block(
    x: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: str,
    hidden_dropout_p: float,
    dropout_p: float,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    seed: Tensor | None = None,
) -> Tensor:
    """x + dropout(feed_forward_update(x)), then a LayerNorm if it has a weight."""
    update = feed_forward_update(x, weight1, bias1, weight2, bias2, activation, hidden_dropout_p, seed)
    total = x + apply_offset_dropout(update, dropout_p, seed, first_column=weight1.shape[0])
    return total if norm_weight is None else F.layer_norm(total, norm_weight.shape, norm_weight, norm_bias, eps)
