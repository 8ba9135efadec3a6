"""A layer's feed-forward block, with the residual sum and the norm or decomposition that follows it."""

from typing import Any, NamedTuple

from torch import Tensor

from tsfast.backends.pytorch import feed_forward as pytorch
from tsfast.backends.reference import feed_forward as reference
from tsfast.backends.reference.feed_forward import ACTIVATIONS
from tsfast.ops.backend import kernels, select_backend
from tsfast.ops.decomposition import decompose
from tsfast.ops.definition import Implementation, Op
from tsfast.ops.dropout import apply_dropout, draw_dropout_mask, draw_seed
from tsfast.ops.norm import Norm, residual_norm
from tsfast.ops.projection import Affine, project

__all__ = ["ACTIVATIONS", "FeedForward", "feed_forward_decomp", "feed_forward_norm", "feed_forward_update"]


class FeedForward(NamedTuple):
    """second(dropout(activation(first(x))))."""

    first: Affine
    second: Affine
    activation: str  # one of ACTIVATIONS
    hidden_dropout_p: float


def _activate_composite(
    x: Tensor, bias: Tensor | None, activation: str, dropout_p: float, seed: Tensor | None = None
) -> Tensor:
    return apply_dropout(reference.activate(x, bias, activation, 0.0), dropout_p)


activate_op = Op(
    "activate",
    reference=reference.activate,
    triton=lambda: Implementation(
        kernels.layers.activate,
        kernels.layers.activate_backward,
        kernels.layers.supports_activate,
        draw_mask=lambda x, bias, activation, dropout_p, seed=None: draw_seed(x, dropout_p),
    ),
    composite=_activate_composite,
)


def _feed_forward_update_composite(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None,
    activation: str, hidden_dropout_p: float, dropout_mask: Tensor | None = None,
) -> Tensor:  # fmt: skip
    backend = select_backend(x)
    # After a convolution on a GPU, PyTorch would add the bias in a pass of its own.
    projection_bias, activation_bias = (None, bias1) if backend == "triton" else (bias1, None)
    hidden = project(x, Affine(weight1, projection_bias))
    hidden = activate_op.run_on(backend, hidden, activation_bias, activation, hidden_dropout_p, None)
    return project(hidden, Affine(weight2, bias2))


def _draw_hidden_mask(x: Tensor, weight1: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """In one draw, so that the size of the chunks changes no result."""
    *_, hidden_dropout_p, _ = args
    return draw_dropout_mask(x, (*x.shape[:2], weight1.shape[0]), hidden_dropout_p)[0]


feed_forward_update_op = Op(
    "feed_forward_update",
    reference=reference.feed_forward_update,
    pytorch=Implementation(
        pytorch.feed_forward_update,
        pytorch.feed_forward_update_backward,
        pytorch.supports_feed_forward_update,
        _draw_hidden_mask,
    ),
    composite=_feed_forward_update_composite,
    unsaved_args=(4,),
)


def _feed_forward_block_composite(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None, activation: str,
    hidden_dropout_p: float, dropout_p: float, norm_weight: Tensor | None, norm_bias: Tensor | None, eps: float,
    seed: Tensor | None = None,
) -> Tensor:  # fmt: skip
    # The norm's kernel adds the last bias, and has its gradient in registers.
    fuses_bias = norm_weight is not None and select_backend(x) == "triton"
    projection_bias, update_bias = (None, bias2) if fuses_bias else (bias2, None)
    update = feed_forward_update_op(x, weight1, bias1, weight2, projection_bias, activation, hidden_dropout_p, None)
    if norm_weight is None:
        return x + apply_dropout(update, dropout_p)
    return residual_norm(x, update, dropout_p, Norm(norm_weight, norm_bias, eps), update_bias)


def _draw_block_seed(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None, activation: str,
    hidden_dropout_p: float, dropout_p: float, *args: Any, **kwargs: Any,
) -> Tensor | None:  # fmt: skip
    return draw_seed(x, max(hidden_dropout_p, dropout_p))


feed_forward_block_op = Op(
    "feed_forward_block",
    reference=reference.feed_forward_block,
    triton=lambda: Implementation(
        kernels.layers.feed_forward_block,
        kernels.layers.feed_forward_block_backward,
        kernels.layers.supports_feed_forward_block,
        _draw_block_seed,
    ),
    composite=_feed_forward_block_composite,
)


def feed_forward_update(x: Tensor, block: FeedForward) -> Tensor:
    return feed_forward_update_op(x, *block.first, *block.second, block.activation, block.hidden_dropout_p, None)


def _get_block_args(x: Tensor, block: FeedForward, dropout_p: float, norm: Norm | None) -> tuple[Any, ...]:
    norm_args = norm or (None, None, 0.0)
    return x, *block.first, *block.second, block.activation, block.hidden_dropout_p, dropout_p, *norm_args, None


def feed_forward_norm(x: Tensor, block: FeedForward, dropout_p: float, norm: Norm) -> Tensor:
    """norm(x + dropout(block(x)))."""
    return feed_forward_block_op(*_get_block_args(x, block, dropout_p, norm))


def feed_forward_decomp(
    x: Tensor, block: FeedForward, dropout_p: float, window: int, with_trend: bool,
    lengths: Tensor | None = None, running_trend: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The decomposition of x + dropout(block(x)). The sum is fused into the block if that is one kernel."""
    args = _get_block_args(x, block, dropout_p, None)
    if feed_forward_block_op.is_supported(select_backend(x), args):
        x, update, dropout_p = feed_forward_block_op(*args), None, 0.0
    else:
        update = feed_forward_update(x, block)
    return decompose(
        x, window, update=update, dropout=dropout_p, with_trend=with_trend, lengths=lengths, running_trend=running_trend
    )
