"""The encoder and decoder layers of both models, under the authors' parameter names.

`lengths` [B] counts the valid steps of each sample of `x`, and `key_lengths` those of `cross`. The padding after them
may hold anything. Its outputs and gradients are zero.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tsfast.nn import children
from tsfast.nn.decomposition import SeriesDecomp
from tsfast.nn.operator import AttentionOutput
from tsfast.nn.padding import batch_norm_by_length, fill_padding, get_length_keywords
from tsfast.nn.residuals import Update, add_and_decompose, add_and_normalize
from tsfast.ops.feed_forward import ACTIVATIONS, FeedForward
from tsfast.ops.pooling import BatchNorm, batch_norm_elu_max_pool, elu_max_pool, should_defer_bias
from tsfast.ops.projection import project
from tsfast.ops.validation import check_lengths, get_padding_mask, require_positive


def _get_cross_keywords(cross: Tensor, lengths: Tensor | None, key_lengths: Tensor | None) -> dict[str, Tensor]:
    """An attention's `key_lengths` defaults to its `lengths`, so an unpadded `cross` needs explicit ones."""
    if lengths is not None and key_lengths is None:
        key_lengths = torch.full((cross.shape[0],), cross.shape[1], device=cross.device)
    return get_length_keywords(lengths, key_lengths)


def _get_activation_name(activation: Any) -> str | None:
    for name, function in ACTIVATIONS.items():
        if function is activation:
            return name
    return None


class _Layer(nn.Module):
    """The feed-forward block and the dropout that all four layers have."""

    def _add_feed_forward(self, d_model: int, d_ff: int | None, dropout: float, activation: str, bias: bool) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")
        self.conv1 = nn.Conv1d(d_model, d_ff or 4 * d_model, 1, bias=bias)
        self.conv2 = nn.Conv1d(d_ff or 4 * d_model, d_model, 1, bias=bias)
        self.dropout = nn.Dropout(dropout)
        self.activation = ACTIVATIONS[activation]

    def _attend(
        self, attention: nn.Module, x: Tensor, source: Tensor, mask: Any, **keywords: Tensor
    ) -> AttentionOutput:
        return attention(x, source, source, attn_mask=mask, **keywords)

    def _defer_dropout(self, update: Tensor) -> tuple[Update, float]:
        return children.defer_dropout(self.dropout, update)

    def _defer_feed_forward(self, x: Tensor) -> tuple[Update, float]:
        """`conv2(dropout(activation(conv1(x))))`, and the `dropout_p` that remains to be applied to it."""
        first = children.get_convolution_parameters(self.conv1, 0)
        second = children.get_convolution_parameters(self.conv2, 0)
        activation, dropout_p = _get_activation_name(self.activation), children.get_dropout_p(self.dropout)
        if first is None or second is None or activation is None or dropout_p is None or x.dim() != 3:
            hidden = self.activation(children.call_convolution(self.conv1, x).mT)
            return self._defer_dropout(self.conv2(self.dropout(hidden)).mT)
        return FeedForward(first, second, activation, dropout_p), dropout_p


class InformerEncoderLayer(_Layer):
    """Attention and feed-forward, each with a residual and a LayerNorm."""

    def __init__(
        self,
        attention: nn.Module,
        d_model: int,
        d_ff: int | None = None,
        dropout: float = 0.1,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.attention = attention
        self._add_feed_forward(d_model, d_ff, dropout, activation, bias=True)
        self.norm1, self.norm2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def forward(self, x: Tensor, attn_mask: Any = None, *, lengths: Tensor | None = None) -> AttentionOutput:
        x = fill_padding(x, lengths)
        update, attention_map = self._attend(self.attention, x, x, attn_mask, **get_length_keywords(lengths))
        x = add_and_normalize(self.norm1, x, *self._defer_dropout(update))
        del update
        x = add_and_normalize(self.norm2, x, *self._defer_feed_forward(x))
        return fill_padding(x, lengths), attention_map


class InformerDecoderLayer(_Layer):
    """Self-attention, cross-attention and feed-forward, each with a residual and a LayerNorm."""

    def __init__(
        self,
        self_attention: nn.Module,
        cross_attention: nn.Module,
        d_model: int,
        d_ff: int | None = None,
        dropout: float = 0.1,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = self_attention, cross_attention
        self._add_feed_forward(d_model, d_ff, dropout, activation, bias=True)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(d_model) for _ in range(3))

    def forward(
        self,
        x: Tensor,
        cross: Tensor,
        x_mask: Any = None,
        cross_mask: Any = None,
        *,
        lengths: Tensor | None = None,
        key_lengths: Tensor | None = None,
        output_length: int | None = None,
    ) -> Tensor:
        """With `output_length`, only that many final steps continue after self-attention.

        They equal those of the full result if the cross-attention is dense and unmasked.
        """
        if output_length is not None and lengths is not None:
            raise ValueError("output_length and lengths cannot be combined, since the final steps may be padding")
        x = fill_padding(x, lengths)
        update, _ = self._attend(self.self_attention, x, x, x_mask, **get_length_keywords(lengths))
        if output_length is not None:
            require_positive("output_length", output_length)
            x, update = x[:, -output_length:], update[:, -output_length:]
        x = add_and_normalize(self.norm1, x, *self._defer_dropout(update))
        del update
        keywords = _get_cross_keywords(cross, lengths, key_lengths)
        update, _ = self._attend(self.cross_attention, x, cross, cross_mask, **keywords)
        x = add_and_normalize(self.norm2, x, *self._defer_dropout(update))
        del update
        x = add_and_normalize(self.norm3, x, *self._defer_feed_forward(x))
        return fill_padding(x, lengths)


class DistillingLayer(nn.Module):
    """Between Informer's encoder layers: circular convolution, batch norm, ELU, and pooling to half the length."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.downConv = nn.Conv1d(channels, channels, 3, padding=1, padding_mode="circular")
        self.norm = nn.BatchNorm1d(channels)
        self.activation = nn.ELU()
        self.maxPool = nn.MaxPool1d(3, stride=2, padding=1)

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        """With `lengths`, the batch statistics cover valid steps only, and the result has `get_output_lengths`."""
        if lengths is not None and x.shape[0] > 0:
            return self._distill_by_length(x, check_lengths("lengths", lengths, x))
        conv = self.downConv
        if not (children.is_unmodified(self.norm, nn.BatchNorm1d) and self._can_fuse_pooling()):
            return self.maxPool(self.activation(self.norm(children.call_convolution(conv, x).mT))).mT
        norm = self._begin_batch_norm()
        if norm is None:
            x = children.call_convolution(conv, x)
            return elu_max_pool(self.norm(x.flatten(0, 1)).view(x.shape))
        defers_bias = x.dim() == 3 and should_defer_bias(x, norm)
        affine = children.get_convolution_parameters(conv, x.shape[1]) if defers_bias else None
        if affine is None:
            return batch_norm_elu_max_pool(children.call_convolution(conv, x), norm)
        x = project(x, affine._replace(bias=None), int(conv.padding[0]))
        return batch_norm_elu_max_pool(x, norm, affine.bias)

    def get_output_lengths(self, lengths: Tensor) -> Tensor:
        """The number of valid steps in each sample of the result: half of `lengths`, rounded up."""
        if not self._has_default_window():
            raise ValueError(f"lengths requires maxPool to be MaxPool1d(3, stride=2, padding=1), got {self.maxPool}")
        return lengths - lengths // 2

    def _has_default_window(self) -> bool:
        pool = self.maxPool
        if not isinstance(pool, nn.MaxPool1d):
            return False
        return (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode) == (3, 2, 1, 1, False)

    def _can_fuse_pooling(self) -> bool:
        activation = self.activation
        is_elu = children.is_unmodified(activation, nn.ELU) and activation.alpha == 1
        return is_elu and children.is_unmodified(self.maxPool, nn.MaxPool1d) and self._has_default_window()

    def _begin_batch_norm(self) -> BatchNorm | None:
        """Count the batch as a call of `norm` would, and return its parameters. None if it must be called."""
        module: Any = self.norm
        norm = children.get_batch_norm_parameters(module)
        if norm is not None and norm.training:
            module.num_batches_tracked.add_(1)
        return norm

    def _distill_by_length(self, x: Tensor, lengths: Tensor) -> Tensor:
        output_lengths = self.get_output_lengths(lengths)
        x = children.call_convolution_by_length(self.downConv, x, lengths)
        norm = self._begin_batch_norm()
        if norm is None:  # the module must see valid steps only, and gathering them synchronises with the device
            is_valid = ~get_padding_mask(lengths, x.shape[1])
            rows = self.norm(x[is_valid])
            x = rows.new_zeros(x.shape).index_put((is_valid,), rows)
        else:
            x = batch_norm_by_length(x, lengths, norm)
        if self._can_fuse_pooling():
            x = elu_max_pool(fill_padding(x, lengths, -torch.inf))
        else:
            x = self.maxPool(fill_padding(self.activation(x.mT).mT, lengths, -torch.inf).mT).mT
        return fill_padding(x, output_lengths)


class AutoformerEncoderLayer(_Layer):
    """Auto-Correlation and feed-forward, each with a residual and a decomposition whose trend is discarded."""

    def __init__(
        self,
        attention: nn.Module,
        d_model: int,
        d_ff: int | None = None,
        moving_avg: int = 25,
        dropout: float = 0.1,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.attention = attention
        self._add_feed_forward(d_model, d_ff, dropout, activation, bias=False)
        self.decomp1, self.decomp2 = SeriesDecomp(moving_avg), SeriesDecomp(moving_avg)

    def forward(self, x: Tensor, attn_mask: Any = None, *, lengths: Tensor | None = None) -> AttentionOutput:
        update, attention_map = self._attend(self.attention, x, x, attn_mask, **get_length_keywords(lengths))
        x, _ = add_and_decompose(self.decomp1, x, *self._defer_dropout(update), with_trend=False, lengths=lengths)
        del update
        x, _ = add_and_decompose(self.decomp2, x, *self._defer_feed_forward(x), with_trend=False, lengths=lengths)
        return x, attention_map


class AutoformerDecoderLayer(_Layer):
    """Self and cross Auto-Correlation and feed-forward. Returns the seasonal part and a `c_out`-wide trend."""

    def __init__(
        self,
        self_attention: nn.Module,
        cross_attention: nn.Module,
        d_model: int,
        c_out: int,
        d_ff: int | None = None,
        moving_avg: int = 25,
        dropout: float = 0.1,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = self_attention, cross_attention
        self._add_feed_forward(d_model, d_ff, dropout, activation, bias=False)
        self.decomp1, self.decomp2, self.decomp3 = (SeriesDecomp(moving_avg) for _ in range(3))
        self.projection = nn.Conv1d(d_model, c_out, 3, padding=1, padding_mode="circular", bias=False)

    def forward(
        self,
        x: Tensor,
        cross: Tensor,
        x_mask: Any = None,
        cross_mask: Any = None,
        *,
        lengths: Tensor | None = None,
        key_lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        options: dict[str, Any] = {"with_trend": True, "lengths": lengths}
        update, _ = self._attend(self.self_attention, x, x, x_mask, **get_length_keywords(lengths))
        x, trend = add_and_decompose(self.decomp1, x, *self._defer_dropout(update), **options)
        del update
        keywords = _get_cross_keywords(cross, lengths, key_lengths)
        update, _ = self._attend(self.cross_attention, x, cross, cross_mask, **keywords)
        x, trend = add_and_decompose(self.decomp2, x, *self._defer_dropout(update), **options, running_trend=trend)
        del update
        x, trend = add_and_decompose(self.decomp3, x, *self._defer_feed_forward(x), **options, running_trend=trend)
        if lengths is None:
            return x, children.call_convolution(self.projection, trend)
        return x, fill_padding(children.call_convolution_by_length(self.projection, trend, lengths), lengths)
