"""Drop-in modules, with the authors' arguments and parameter names."""

from tsfast.nn.attention_layer import AttentionLayer
from tsfast.nn.auto_correlation import AutoCorrelation, AutoCorrelationLayer
from tsfast.nn.decomposition import MultiSeriesDecomp, SeasonalNorm, SeriesDecomp
from tsfast.nn.embedding import SeriesEmbedding
from tsfast.nn.full_attention import FullAttention
from tsfast.nn.layers import (
    AutoformerDecoderLayer,
    AutoformerEncoderLayer,
    DistillingLayer,
    InformerDecoderLayer,
    InformerEncoderLayer,
)
from tsfast.nn.prob_attention import ProbAttention
from tsfast.nn.selection import record_selection
from tsfast.nn.stacks import AutoformerDecoder, Encoder, InformerDecoder

__all__ = [
    "AttentionLayer",
    "AutoCorrelation",
    "AutoCorrelationLayer",
    "AutoformerDecoder",
    "AutoformerDecoderLayer",
    "AutoformerEncoderLayer",
    "DistillingLayer",
    "Encoder",
    "FullAttention",
    "InformerDecoder",
    "InformerDecoderLayer",
    "InformerEncoderLayer",
    "MultiSeriesDecomp",
    "ProbAttention",
    "SeasonalNorm",
    "SeriesDecomp",
    "SeriesEmbedding",
    "record_selection",
]
