"""ProbSparse attention, and dense attention as the case in which every query is active."""

from .backward import dense_attention_backward, sparse_attention_backward
from .forward import dense_attention, sparse_attention, supports_dense_attention
from .measure import sparsity_measure
from .selection import top_queries

__all__ = [
    "dense_attention",
    "dense_attention_backward",
    "sparse_attention",
    "sparse_attention_backward",
    "sparsity_measure",
    "supports_dense_attention",
    "top_queries",
]
