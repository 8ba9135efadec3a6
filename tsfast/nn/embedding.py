"""Value, position and calendar embeddings, under the authors' parameter names."""

import math

import torch
from torch import Tensor, nn

from tsfast.nn import children
from tsfast.nn.padding import fill_padding, get_length_keywords, pad_circular_by_length
from tsfast.ops.projection import add_embeddings, embed

_STORED_POSITION_COUNT = 5000  # as in the authors' checkpoints
_TIME_FEATURE_COUNTS = {"s": 6, "t": 5, "h": 4, "d": 3, "b": 3, "w": 2, "m": 1, "a": 1}
_CALENDAR_ROW_COUNTS = {"month": 13, "day": 32, "weekday": 7, "hour": 24, "minute": 4}  # in feature order


def create_sinusoid_table(row_count: int, width: int, device: torch.device | None = None) -> Tensor:
    """[row_count, width], with sines in the even columns and cosines in the odd ones."""
    frequencies = (torch.arange(0, width, 2, device=device).float() * -(math.log(10000.0) / width)).exp()
    angles = torch.arange(row_count, device=device).float()[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].contiguous()


class ValueEmbedding(nn.Module):
    """A circular convolution of width 3 over time."""

    def __init__(self, channels: int, d_model: int, bias: bool = True) -> None:
        super().__init__()
        self.tokenConv = nn.Conv1d(channels, d_model, 3, padding=1, padding_mode="circular", bias=bias)
        nn.init.kaiming_normal_(self.tokenConv.weight, mode="fan_in", nonlinearity="leaky_relu")

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            return children.call_convolution(self.tokenConv, x)
        return fill_padding(children.call_convolution_by_length(self.tokenConv, x, lengths), lengths)

    fusable_forward = forward


class PositionEmbedding(nn.Module):
    """The sine and cosine table, for any length."""

    pe: Tensor

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.register_buffer("pe", create_sinusoid_table(_STORED_POSITION_COUNT, d_model)[None])

    def forward(self, x: Tensor) -> Tensor:
        table, length = self.pe, x.shape[1]
        _, stored_count, width = table.shape
        if length <= stored_count:
            return table[:, :length]
        extension = create_sinusoid_table(length, width, table.device)[None, stored_count:]
        return torch.cat([table, extension.to(table.dtype)], dim=1)


def _require_feature_count(time_features: Tensor, expected: int, allows_more: bool) -> None:
    actual = time_features.shape[-1]
    if actual < expected or (actual > expected and not allows_more):
        raise ValueError(f"x_mark must have {expected} time features for this embed and freq, got {actual}")


class ContinuousCalendar(nn.Module):
    """A linear map of calendar features in [-0.5, 0.5]."""

    def __init__(self, d_model: int, freq: str, bias: bool) -> None:
        super().__init__()
        self.embed = nn.Linear(_TIME_FEATURE_COUNTS[freq], d_model, bias=bias)

    def forward(self, time_features: Tensor) -> Tensor:
        _require_feature_count(time_features, self.embed.in_features, allows_more=False)
        return self.embed(time_features)


class _FixedTable(nn.Module):
    def __init__(self, row_count: int, d_model: int) -> None:
        super().__init__()
        self.emb = nn.Embedding.from_pretrained(create_sinusoid_table(row_count, d_model))

    def forward(self, index: Tensor) -> Tensor:
        return self.emb(index).detach()


class TableCalendar(nn.Module):
    """One table each for month, day, weekday, hour and, with `freq="t"`, quarter hour. They are learned or fixed."""

    def __init__(self, d_model: int, freq: str, learned: bool) -> None:
        super().__init__()
        self.fields = [field for field in _CALENDAR_ROW_COUNTS if field != "minute" or freq == "t"]
        table_class = nn.Embedding if learned else _FixedTable
        for field in reversed(self.fields):
            self.add_module(f"{field}_embed", table_class(_CALENDAR_ROW_COUNTS[field], d_model))

    def forward(self, time_features: Tensor) -> Tensor:
        _require_feature_count(time_features, len(self.fields), allows_more=True)
        index = time_features.long()
        embeddings = [getattr(self, f"{field}_embed")(index[..., i]) for i, field in enumerate(self.fields)]
        return sum(embeddings[1:], embeddings[0])


class SeriesEmbedding(nn.Module):
    """The sum of the embeddings, then dropout. `embed` is `timeF`, `fixed`, `learned`, or None for no calendar."""

    def __init__(
        self,
        channels: int,
        d_model: int,
        embed: str | None = "timeF",
        freq: str = "h",
        dropout: float = 0.1,
        *,
        positions: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if embed not in ("timeF", "fixed", "learned", None):
            raise ValueError(f"embed must be timeF, fixed, learned or None, got {embed!r}")
        if embed is not None and freq not in _TIME_FEATURE_COUNTS:
            raise ValueError(f"freq must be one of {', '.join(_TIME_FEATURE_COUNTS)}, got {freq!r}")
        self.positions = positions
        self.value_embedding = ValueEmbedding(channels, d_model, bias)
        self.position_embedding = PositionEmbedding(d_model)  # Autoformer's checkpoints hold it, though unused
        self.temporal_embedding: nn.Module | None = None
        if embed == "timeF":
            self.temporal_embedding = ContinuousCalendar(d_model, freq, bias)
        elif embed is not None:
            self.temporal_embedding = TableCalendar(d_model, freq, learned=embed == "learned")
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, x_mark: Tensor | None = None, *, lengths: Tensor | None = None) -> Tensor:
        """[B,L,channels] and time features [B,L,F] to [B,L,d_model], with zeros after each sample's `lengths`."""
        if x_mark is not None:
            x_mark = fill_padding(x_mark, lengths)
        value_embedding, dropout_p, affine = self.value_embedding, children.get_dropout_p(self.dropout), None
        if dropout_p is not None and x.dim() == 3 and children.is_fusable(value_embedding, ValueEmbedding):
            affine = children.get_convolution_parameters(value_embedding.tokenConv, x.shape[1])
        if affine is None or dropout_p is None:
            values = value_embedding(x, **get_length_keywords(lengths))
            output = children.call_dropout(self.dropout, add_embeddings(values, *self._embed_time(x, x_mark)))
            return fill_padding(output, lengths)
        conv = value_embedding.tokenConv
        if lengths is None:
            return embed(x, affine, int(conv.padding[0]), *self._embed_time(x, x_mark), dropout_p)
        padded = pad_circular_by_length(x, lengths, children.get_circular_padding(conv))
        return fill_padding(embed(padded, affine, 0, *self._embed_time(x, x_mark), dropout_p), lengths)

    def _embed_time(self, x: Tensor, x_mark: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The position and calendar embeddings, each None if it is not in use."""
        position_embedding = self.position_embedding if self.positions else None
        temporal_embedding = None if x_mark is None else self.temporal_embedding
        positions = None if position_embedding is None else position_embedding(x)
        return positions, None if temporal_embedding is None else temporal_embedding(x_mark)
