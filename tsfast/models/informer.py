"""Informer (Zhou et al., AAAI 2021)."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsfast.cuda_graphs import replay_forward
from tsfast.models.stacks import Forecaster
from tsfast.nn import (
    AttentionLayer,
    DistillingLayer,
    Encoder,
    FullAttention,
    InformerDecoder,
    InformerDecoderLayer,
    InformerEncoderLayer,
    ProbAttention,
    SeriesEmbedding,
)
from tsfast.ops.validation import require_floats, require_positive, require_shape

_Decoder = InformerDecoder  # pickles name it


class _EncoderStack(nn.Module):
    """Encoder i reads the last L // 2^i steps. The outputs are concatenated along time."""

    def __init__(self, encoders: Iterable[Encoder]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Any]]:
        """The output, and a list of attention maps for each encoder."""
        length, min_length = x.shape[1], 2 ** (len(self.encoders) - 1)
        if length < min_length:
            raise ValueError(f"x_enc must have at least {min_length} steps, got {length}")
        results = [encoder(x[:, -(length // 2**index) :]) for index, encoder in enumerate(self.encoders)]
        return torch.cat([output for output, _ in results], dim=1), [maps for _, maps in results]


class Informer(Forecaster):
    """A distilling ProbSparse encoder, and a decoder that emits the whole horizon in one pass.

    `x_dec` is the last `label_len` known steps followed by `pred_len` zeros. `attn="full"` uses dense attention, and
    `measure="exact"` ranks queries on all keys. Forecasts repeat in eval mode unless `eval_seed` is None.
    With `output_attention` it returns the forecast and the encoder's attention maps, as the authors' model does.
    """

    output_attention = False

    def __init__(
        self,
        enc_in: int,
        dec_in: int,
        c_out: int,
        seq_len: int = 96,
        label_len: int = 48,
        pred_len: int = 96,
        factor: float = 5,
        d_model: int = 512,
        n_heads: int = 8,
        e_layers: int | Sequence[int] = 2,
        d_layers: int = 1,
        d_ff: int = 2048,
        dropout: float = 0.05,
        attn: str = "prob",
        embed: str | None = "timeF",
        freq: str = "h",
        activation: str = "gelu",
        output_attention: bool = False,
        *,
        distil: bool = True,
        mix: bool = True,
        measure: str = "sampled",
        eval_seed: int | None = 0,
    ) -> None:
        super().__init__(enc_in, seq_len, label_len, pred_len, embed, dec_in=dec_in, c_out=c_out, d_layers=d_layers)
        if attn not in ("prob", "full"):
            raise ValueError(f"attn must be prob or full, got {attn!r}")
        self.dec_in, self.output_attention = dec_in, output_attention

        def create_attention(
            causal: bool = False, dense: bool = attn == "full", with_map: bool = False
        ) -> AttentionLayer:
            inner = (
                FullAttention(causal, attention_dropout=dropout, output_attention=with_map)
                if dense
                else ProbAttention(causal, factor, None, dropout, with_map, eval_seed=eval_seed, measure=measure)
            )
            return AttentionLayer(inner, d_model, n_heads, mix=mix and causal)

        def create_encoder(depth: int) -> Encoder:
            require_positive("e_layers", depth)
            layers = [
                InformerEncoderLayer(create_attention(with_map=output_attention), d_model, d_ff, dropout, activation)
                for _ in range(depth)
            ]
            conv_layers = [DistillingLayer(d_model) for _ in layers[1:]] if distil else None
            return Encoder(layers, conv_layers, nn.LayerNorm(d_model))

        def create_decoder_layer() -> InformerDecoderLayer:
            return InformerDecoderLayer(
                create_attention(causal=True), create_attention(dense=True), d_model, d_ff, dropout, activation
            )

        self.enc_embedding = SeriesEmbedding(enc_in, d_model, embed, freq, dropout)
        self.dec_embedding = SeriesEmbedding(dec_in, d_model, embed, freq, dropout)
        self.encoder = (
            create_encoder(e_layers) if isinstance(e_layers, int) else _EncoderStack(map(create_encoder, e_layers))
        )
        self.decoder = InformerDecoder([create_decoder_layer() for _ in range(d_layers)], nn.LayerNorm(d_model))
        self.projection = nn.Linear(d_model, c_out)

    @replay_forward
    def forward(self, x_enc: Tensor, x_mark_enc: Tensor | None, x_dec: Tensor, x_mark_dec: Tensor | None) -> Any:
        """The forecast, [B, pred_len, c_out], and with `output_attention` a list of [B,H,L,L] maps too."""
        require_floats("x_dec", x_dec, "BLC")
        self.check_inputs(x_enc, x_mark_enc, x_mark_dec, x_dec.shape[1])
        require_shape("x_dec", x_dec, "BLC", (x_enc.shape[0], None, self.dec_in))
        if x_dec.shape[1] < self.pred_len:
            raise ValueError(f"x_dec must have at least pred_len ({self.pred_len}) steps, got {x_dec.shape[1]}")
        memory, maps = self.encoder(self.enc_embedding(x_enc, x_mark_enc))
        decoded = self.decoder(self.dec_embedding(x_dec, x_mark_dec), memory, output_length=self.pred_len)
        forecast = self.projection(decoded)
        return (forecast, maps) if self.output_attention else forecast

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Most of these keys match ours, so without `strict` such a checkpoint would load and forecast wrongly.
        if f"{prefix}decoder.projection.weight" in state_dict:
            raise RuntimeError(
                "this checkpoint is of the Informer in Time-Series-Library, or of a port such as thuml/Autoformer "
                "or NeuralForecast, which computes a different function from Informer2020's. Load it into that "
                "code base's own model, and call tsfast.patch on it"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


class InformerStack(Informer):
    """Informer with one encoder for each entry of `e_layers`, each reading half as far back as the one before."""

    def __init__(self, *args: Any, e_layers: Sequence[int] = (3, 2, 1), **kwargs: Any) -> None:
        if isinstance(e_layers, int) or not e_layers:
            raise ValueError(f"e_layers must list the depth of each encoder, such as [3, 2, 1], got {e_layers!r}")
        kwargs["e_layers"] = e_layers
        super().__init__(*args, **kwargs)
