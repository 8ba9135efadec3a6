"""The ops of ProbSparse attention. `tsfast.backends.reference.prob_attention` describes their arguments."""

from typing import Any

import torch
from torch import Tensor

from tsfast.backends.pytorch import prob_attention as pytorch
from tsfast.backends.reference import prob_attention as reference
from tsfast.backends.reference.precision import get_accumulator_dtype
from tsfast.ops.backend import kernels
from tsfast.ops.definition import Implementation, Op, Schema


def _allocate_measure(q: Tensor, *other_args: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=get_accumulator_dtype(q))


sparsity_measure_op = Op(
    "sparsity_measure",
    reference=reference.sparsity_measure,
    pytorch=Implementation(pytorch.sparsity_measure),
    triton=lambda: Implementation(kernels.prob_attention.sparsity_measure),
    schema=Schema(
        "(Tensor q, Tensor k, Tensor? sample, Tensor? key_lengths=None, float factor=0.0, int? seed=None,"
        " SymInt[]? seeded_shape=None) -> Tensor",
        _allocate_measure,
    ),
    head_dim_args=(0,),
    is_validated=True,
)


def _allocate_active_queries(measure: Tensor, count: int, *other_args: Any) -> Tensor:
    return measure.new_empty(*measure.shape[:2], count, dtype=torch.int64)


top_queries_op = Op(
    "top_queries",
    reference=reference.top_queries,
    pytorch=Implementation(pytorch.top_queries),
    triton=lambda: Implementation(kernels.prob_attention.top_queries),
    schema=Schema(
        "(Tensor measure, SymInt count, Tensor? lengths=None, float factor=0.0) -> Tensor", _allocate_active_queries
    ),
    is_validated=True,
)


def _allocate_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    active: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    scale: float,
    dropout_scale: float,
    causal: bool,
    is_fill_cumulative: bool,
    head_major: bool,
    *other_args: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for the backward pass the active rows and their log-sum-exp."""
    (batch_size, length, head_count, _), value_dim, dtype = q.shape, v.shape[3], get_accumulator_dtype(q)
    out = v.new_empty(batch_size, *((head_count, length) if head_major else (length, head_count)), value_dim)
    return out, v.new_empty(*active.shape, value_dim, dtype=dtype), v.new_empty(active.shape, dtype=dtype)


sparse_attention_op = Op(
    "sparse_attention",
    reference=reference.sparse_attention,
    pytorch=Implementation(pytorch.sparse_attention, pytorch.sparse_attention_backward),
    triton=lambda: Implementation(
        kernels.prob_attention.sparse_attention, kernels.prob_attention.sparse_attention_backward
    ),
    schema=Schema(
        "(Tensor q, Tensor k, Tensor v, Tensor active, Tensor? bias, Tensor? keep, float scale, float keep_scale,"
        " bool causal, bool running_sum, bool head_major, Tensor? lengths=None, Tensor? key_lengths=None,"
        " Tensor? fill_weights=None, bool is_bias_gathered=False) -> (Tensor, Tensor, Tensor)",
        _allocate_attention,
    ),
    head_dim_args=(0, 2),
    is_validated=True,
)
