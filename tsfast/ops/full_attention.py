"""Softmax attention over all keys.

The backward passes of `scaled_dot_product_attention` lose all accuracy once the scores are large, as they are for
unscaled data. The op's own passes therefore serve every call that needs a gradient.
"""

from typing import Any

import torch
from torch import Tensor

from tsfast._compat import is_exporting
from tsfast.backends.pytorch import full_attention as pytorch
from tsfast.backends.reference import full_attention as reference
from tsfast.backends.reference.full_attention import dense_probabilities as dense_probabilities
from tsfast.backends.reference.precision import get_accumulator_dtype, get_autocast_dtype
from tsfast.ops.backend import kernels, select_backend
from tsfast.ops.definition import Implementation, Op, Schema
from tsfast.ops.dropout import apply_dropout, draw_dropout_mask


def _allocate_attention(q: Tensor, k: Tensor, v: Tensor, *other_args: Any) -> tuple[Tensor, Tensor]:
    """The output, and for the backward pass its log-sum-exp."""
    batch_size, length, head_count, _ = q.shape
    logsumexp = q.new_empty(batch_size, head_count, length, dtype=get_accumulator_dtype(q))
    return v.new_empty(batch_size, length, head_count, v.shape[3]), logsumexp


dense_attention_op = Op(
    "dense_attention",
    reference=reference.dense_attention,
    pytorch=Implementation(pytorch.dense_attention, pytorch.dense_attention_backward),
    triton=lambda: Implementation(
        kernels.prob_attention.dense_attention,
        kernels.prob_attention.dense_attention_backward,
        kernels.prob_attention.supports_dense_attention,
    ),
    schema=Schema(
        "(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? dropout_mask, float scale, float dropout_scale,"
        " bool causal, Tensor? lengths, Tensor? key_lengths) -> (Tensor, Tensor)",
        _allocate_attention,
    ),
    saved_results=(0,),
)


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None,
    scale: float,
    causal: bool = False,
    dropout: float = 0.0,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """[B,H,L,D] for head-major q [B,H,L,E], k [B,H,S,E] and v [B,H,S,D]. The backward pass reads the result."""
    backend = select_backend(q) if q.shape[0] != 0 else "reference"
    if lengths is None and key_lengths is None:
        needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, bias))
        # Dropout takes one path with and without gradients, since checkpointing must draw the same mask in both.
        if backend != "reference" and not dropout and not needs_gradient:
            return pytorch.fused_attention(q, k, v, bias, scale, causal)
        # With dropout on a CPU, saving the probabilities is faster than recomputing them.
        if backend == "reference" or is_exporting() or (dropout and backend == "pytorch" and q.is_cpu):
            return apply_dropout(dense_probabilities(q, k, bias, scale, causal), dropout).to(v.dtype) @ v

    score_shape = (*q.shape[:3], k.shape[2])
    dropout_mask, dropout_scale = draw_dropout_mask(q, score_shape, dropout, as_seed=True)
    if (autocast_dtype := get_autocast_dtype(q)) is not None and q.dtype != torch.float64:
        q, k, v = q.to(autocast_dtype), k.to(autocast_dtype), v.to(autocast_dtype)
    out = dense_attention_op.run_on(
        backend, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2),
        None if bias is None else bias.expand(score_shape), dropout_mask, scale, dropout_scale, causal,
        lengths, key_lengths,
    )  # fmt: skip
    return out.transpose(1, 2)
