"""Autoformer (Wu et al., NeurIPS 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsfast.cuda_graphs import replay_forward
from tsfast.models.stacks import Forecaster
from tsfast.nn import (
    AutoCorrelation,
    AutoCorrelationLayer,
    AutoformerDecoder,
    AutoformerDecoderLayer,
    AutoformerEncoderLayer,
    Encoder,
    SeasonalNorm,
    SeriesDecomp,
    SeriesEmbedding,
    record_selection,
)
from tsfast.ops import Delays

_Decoder = AutoformerDecoder  # pickles name it


class Autoformer(Forecaster):
    """An encoder and a decoder that decompose after every block, and forecast trend and season separately.

    The decoder starts from the decomposition of `x_enc`, so `x_dec` is not read. Its trend stream has a channel for
    each input: to forecast one series from many, keep `c_out = enc_in` and take that column.
    """

    def __init__(
        self,
        enc_in: int,
        dec_in: int,
        c_out: int,
        seq_len: int = 96,
        label_len: int = 48,
        pred_len: int = 96,
        factor: float = 3,
        d_model: int = 512,
        n_heads: int = 8,
        e_layers: int = 2,
        d_layers: int = 1,
        d_ff: int = 2048,
        dropout: float = 0.05,
        embed: str | None = "timeF",
        freq: str = "h",
        activation: str = "gelu",
        moving_avg: int = 25,
    ) -> None:
        super().__init__(enc_in, seq_len, label_len, pred_len, embed, e_layers=e_layers, d_layers=d_layers)
        if not enc_in == dec_in == c_out:
            raise ValueError(
                f"dec_in and c_out must equal enc_in ({enc_in}), got {dec_in} and {c_out}: "
                "Autoformer forecasts every input, so take the columns you need from its output"
            )
        layer_arguments = (d_ff, moving_avg, dropout, activation)

        def create_correlation() -> AutoCorrelationLayer:
            return AutoCorrelationLayer(AutoCorrelation(False, factor, attention_dropout=dropout), d_model, n_heads)

        self.decomp = SeriesDecomp(moving_avg)
        self.enc_embedding = SeriesEmbedding(enc_in, d_model, embed, freq, dropout, positions=False, bias=False)
        self.dec_embedding = SeriesEmbedding(dec_in, d_model, embed, freq, dropout, positions=False, bias=False)
        encoder_layers = [
            AutoformerEncoderLayer(create_correlation(), d_model, *layer_arguments) for _ in range(e_layers)
        ]
        self.encoder = Encoder(encoder_layers, norm_layer=SeasonalNorm(d_model))
        decoder_layers = [
            AutoformerDecoderLayer(create_correlation(), create_correlation(), d_model, c_out, *layer_arguments)
            for _ in range(d_layers)
        ]
        self.decoder = AutoformerDecoder(decoder_layers, SeasonalNorm(d_model), nn.Linear(d_model, c_out))

    def components(
        self, x_enc: Tensor, x_mark_enc: Tensor | None, x_dec: Tensor | None, x_mark_dec: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The forecast's (trend, seasonal) parts, each [B, pred_len, c_out]."""
        self.check_inputs(x_enc, x_mark_enc, x_mark_dec, self.label_len + self.pred_len)
        start = x_enc.shape[1] - self.label_len
        if start < 0:
            raise ValueError(f"x_enc must have at least label_len ({self.label_len}) steps, got {x_enc.shape[1]}")
        seasonal, trend = self.decomp(x_enc)
        seasonal = F.pad(seasonal[:, start:], (0, 0, 0, self.pred_len))
        trend = torch.cat([trend[:, start:], x_enc.mean(1, keepdim=True).expand(-1, self.pred_len, -1)], dim=1)
        memory, _ = self.encoder(self.enc_embedding(x_enc, x_mark_enc))
        seasonal, trend = self.decoder(self.dec_embedding(seasonal, x_mark_dec), memory, trend=trend)
        return trend[:, self.label_len :], seasonal[:, self.label_len :]

    @replay_forward
    def forward(
        self, x_enc: Tensor, x_mark_enc: Tensor | None, x_dec: Tensor | None, x_mark_dec: Tensor | None
    ) -> Tensor:
        """The forecast, [B, pred_len, c_out]."""
        return torch.add(*self.components(x_enc, x_mark_enc, x_dec, x_mark_dec))

    @torch.no_grad()
    def delays(
        self, x_enc: Tensor, x_mark_enc: Tensor | None, x_dec: Tensor | None, x_mark_dec: Tensor | None
    ) -> dict[str, Delays]:
        """The delays that each Auto-Correlation layer selects for these inputs, by the layer's name."""
        with record_selection(self) as selections:
            self.components(x_enc, x_mark_enc, x_dec, x_mark_dec)
        return {name.rpartition(".")[0]: delays for name, delays in selections.items() if isinstance(delays, Delays)}
