"""The operators as functions, whole and stage by stage."""

from tsfast.ops.auto_correlation_stages import (
    Delays,
    aggregate_delays,
    auto_correlation,
    correlation_map,
    lag_scores,
    top_delays,
)
from tsfast.ops.counts import delay_count, sparse_count
from tsfast.ops.decomposition import residual_decomp, series_decomp
from tsfast.ops.prob_attention_stages import (
    active_probabilities,
    attention_map,
    prob_attention,
    select_queries,
    sparse_attention,
    sparsity_measure,
    top_queries,
)
from tsfast.ops.sampling import sample_keys

__all__ = [
    "Delays",
    "active_probabilities",
    "aggregate_delays",
    "attention_map",
    "auto_correlation",
    "correlation_map",
    "delay_count",
    "lag_scores",
    "prob_attention",
    "residual_decomp",
    "sample_keys",
    "select_queries",
    "series_decomp",
    "sparse_attention",
    "sparse_count",
    "sparsity_measure",
    "top_delays",
    "top_queries",
]
