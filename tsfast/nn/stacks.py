"""The encoder and decoder stacks of both models, with the authors' arguments and parameter names.

`lengths` and `key_lengths` are as in `tsfast.nn.layers`. A stack passes them to its layers only when they are given.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from tsfast.cuda_graphs import ReplayedModule, replay_forward
from tsfast.nn.children import call_layer_norm
from tsfast.nn.decomposition import SeasonalNorm
from tsfast.nn.padding import fill_padding, get_length_keywords


def _apply_final_norm(norm: nn.Module | None, x: Tensor, lengths: Tensor | None) -> Tensor:
    """Any `norm` but a `SeasonalNorm` must treat each step separately, since it does not get `lengths`."""
    if norm is None:
        return x
    if isinstance(norm, SeasonalNorm):
        return norm(x, **get_length_keywords(lengths))
    return fill_padding(call_layer_norm(norm, x), lengths)


class Encoder(ReplayedModule):
    """Informer's or Autoformer's encoder: `attn_layers`, with one of `conv_layers` between each two, then a norm."""

    def __init__(
        self,
        attn_layers: Iterable[nn.Module],
        conv_layers: Iterable[nn.Module] | None = None,
        norm_layer: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.attn_layers = nn.ModuleList(attn_layers)
        self.conv_layers: Any = nn.ModuleList(conv_layers)
        self.norm = norm_layer
        if len(self.conv_layers) not in (0, len(self.attn_layers) - 1):
            raise ValueError(
                f"conv_layers must have one module fewer than attn_layers ({len(self.attn_layers)}), "
                f"got {len(self.conv_layers)}"
            )

    @replay_forward
    def forward(
        self, x: Tensor, attn_mask: Any = None, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The output, whose samples have `get_output_lengths(lengths)` steps, and each layer's attention map."""
        attention_maps, conv_layers = [], list(self.conv_layers)
        for index, layer in enumerate(self.attn_layers):
            x, attention_map = layer(x, attn_mask=attn_mask, **get_length_keywords(lengths))
            attention_maps.append(attention_map)
            if index < len(conv_layers):
                x = conv_layers[index](x, **get_length_keywords(lengths))
                lengths = None if lengths is None else conv_layers[index].get_output_lengths(lengths)
        return _apply_final_norm(self.norm, x, lengths), attention_maps

    def get_output_lengths(self, lengths: Tensor) -> Tensor:
        """The number of valid steps in each sample of the output, which are a decoder's `key_lengths`."""
        for layer in self.conv_layers:
            lengths = layer.get_output_lengths(lengths)
        return lengths


class InformerDecoder(ReplayedModule):
    """`InformerDecoderLayer`s, then a norm."""

    def __init__(self, layers: Iterable[nn.Module], norm_layer: nn.Module | None = None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = norm_layer

    @replay_forward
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
        """The last layer gets `output_length`, and so computes only that many final steps."""
        keywords: dict[str, Any] = get_length_keywords(lengths, key_lengths)
        for count, layer in enumerate(self.layers, start=1):
            if output_length is not None and count == len(self.layers):
                keywords["output_length"] = output_length
            x = layer(x, cross, x_mask=x_mask, cross_mask=cross_mask, **keywords)
        return _apply_final_norm(self.norm, x, lengths)


class AutoformerDecoder(ReplayedModule):
    """`AutoformerDecoderLayer`s, whose trends are summed, then a norm and a projection of the seasonal part."""

    def __init__(
        self, layers: Iterable[nn.Module], norm_layer: nn.Module | None = None, projection: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = norm_layer
        self.projection = projection

    @replay_forward
    def forward(
        self,
        x: Tensor,
        cross: Tensor,
        x_mask: Any = None,
        cross_mask: Any = None,
        trend: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        key_lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The seasonal part, and the sum of `trend` [B,L,c_out] and the layers' trends."""
        keywords = get_length_keywords(lengths, key_lengths)
        trend = None if trend is None else fill_padding(trend, lengths)
        for layer in self.layers:
            x, layer_trend = layer(x, cross, x_mask=x_mask, cross_mask=cross_mask, **keywords)
            trend = layer_trend if trend is None else trend + layer_trend
        x = _apply_final_norm(self.norm, x, lengths)
        return x if self.projection is None else fill_padding(self.projection(x), lengths), trend
