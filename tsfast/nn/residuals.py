"""The residual connections of a layer, each with the norm or decomposition module that follows it.

An `update` is a tensor, or a `FeedForward` that has not run on `x` yet, so that one kernel can compute both.
"""

from typing import Any

from torch import Tensor

from tsfast.nn import children
from tsfast.nn.decomposition import SeriesDecomp
from tsfast.nn.padding import get_length_keywords
from tsfast.ops.decomposition import residual_decomp
from tsfast.ops.dropout import apply_dropout
from tsfast.ops.feed_forward import FeedForward, feed_forward_decomp, feed_forward_norm, feed_forward_update
from tsfast.ops.norm import residual_norm

type Update = Tensor | FeedForward


def _compute_update(x: Tensor, update: Update) -> Tensor:
    return update if isinstance(update, Tensor) else feed_forward_update(x, update)


def add_and_normalize(norm: Any, x: Tensor, update: Update, dropout_p: float) -> Tensor:
    """`norm(x + dropout(update))`."""
    parameters = children.get_norm_parameters(norm)
    if parameters is None:
        return norm(x + apply_dropout(_compute_update(x, update), dropout_p))
    if isinstance(update, Tensor):
        return residual_norm(children.clone_if_frozen(x, parameters.weight), update, dropout_p, parameters)
    return feed_forward_norm(x, update, dropout_p, parameters)


def add_and_decompose(
    decomp: Any,
    x: Tensor,
    update: Update,
    dropout_p: float,
    *,
    with_trend: bool,
    lengths: Tensor | None = None,
    running_trend: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """`decomp(x + dropout(update))`, plus `running_trend` in the trend, which may be None without `with_trend`."""
    window = decomp.get_fusable_window() if children.is_fusable(decomp, SeriesDecomp) else None
    if window is None or (isinstance(update, Tensor) and x.shape != update.shape):
        total = x + apply_dropout(_compute_update(x, update), dropout_p)
        seasonal, trend = decomp(total, **get_length_keywords(lengths))
        return seasonal, trend if running_trend is None else running_trend + trend
    if isinstance(update, Tensor):
        return residual_decomp(
            x, update, window, dropout=dropout_p, with_trend=with_trend, lengths=lengths, running_trend=running_trend
        )
    return feed_forward_decomp(x, update, dropout_p, window, with_trend, lengths, running_trend)
