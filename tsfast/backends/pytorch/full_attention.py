"""Softmax attention for given rows of q, forward and backward, and dense attention as the case of all rows.

Selective checkpointing may save any matmul's result, so none is modified in place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast import _compat
from tsfast.backends.derivatives import Gradients, SavedTensors
from tsfast.backends.pytorch import thresholds
from tsfast.backends.pytorch.chunks import Lanes, allocate_result, get_sample_size, map_batch
from tsfast.backends.reference.dropout import get_dropout_mask
from tsfast.backends.reference.precision import get_accumulator_dtype, upcast_half
from tsfast.backends.reference.prob_attention import get_tail_mask, mask_scores

# The head axis of the tensors that `map_batch` slices: [B,L,H,E], [B,H,u,...] and the lengths [B].
SERIES_AXIS, ROWS_AXIS, NO_AXIS = 2, 1, None
# The relative error of flash attention's gradients is a few roundings times the size of the scores.
_MAX_FLASH_LOGSUMEXP = 16.0


def to_head_major(x: Tensor, lengths: Tensor | None = None) -> Tensor:
    """[B,L,H,E] as [B,H,L,E] in the accumulator's dtype, with zero padding. matmul needs no copy of one sample."""
    x = upcast_half(x).transpose(1, 2)
    if lengths is not None:
        is_padding = get_tail_mask(lengths, x.shape[2])[:, None, :, None]
        return torch.where(is_padding, x.new_zeros(()), x, out=x.new_empty(x.shape))
    return x if x.shape[0] == 1 and x.numel() <= thresholds.FEW_ELEMENTS else x.contiguous()


def allocate_logsumexp(q: Tensor, shape: Sequence[int]) -> Tensor:
    """A log-sum-exp that was not computed. Infinity makes any backend's backward pass recompute the softmax."""
    return q.new_full(shape, torch.inf, dtype=get_accumulator_dtype(q))


class RowAttention(NamedTuple):
    """Head-major operands in the accumulator's dtype. `q_rows` [B,H,u,E] is scaled, and `bias` is [B,H,u,S]."""

    q_rows: Tensor
    keys: Tensor
    values: Tensor
    active: Tensor
    bias: Tensor | None
    dropout_mask: Tensor | None
    dropout_scale: float
    causal: bool
    lengths: Tensor | None
    key_lengths: Tensor | None
    zeroes_masked_rows: bool

    def compute_probabilities(self) -> Tensor:
        scores = self.q_rows @ self.keys.mT
        if self.bias is not None:
            scores = scores + self.bias.to(scores.dtype)
        scores = mask_scores(scores, self.active, self.causal, self.lengths, self.key_lengths)
        if not self.zeroes_masked_rows:
            return scores.softmax(3)
        return torch.where(scores.amax(3, keepdim=True) == -torch.inf, 0, scores.softmax(3))

    def apply_dropout(self, x: Tensor) -> Tensor:
        return x if self.dropout_mask is None else (x * self.dropout_mask.view(torch.uint8)).mul_(self.dropout_scale)

    def compute_output(self) -> Tensor:
        return self.apply_dropout(self.compute_probabilities()) @ self.values

    def compute_gradients(self, grad_rows: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the scores and of `values`.

        softmax's correction term is sum(p * dP), which cancels exactly in a one-hot row. dO.O would not.
        """
        probabilities = self.compute_probabilities()
        score_grads = self.apply_dropout(grad_rows @ self.values.mT) * probabilities
        score_grads.addcmul_(probabilities, score_grads.sum(3, keepdim=True), value=-1)
        return score_grads, self.apply_dropout(probabilities).mT @ grad_rows


def fused_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, causal: bool) -> Tensor:
    """`scaled_dot_product_attention` on head-major inputs. Its backward pass is inaccurate for large scores."""
    if bias is not None and bias.dtype != q.dtype:
        lowest = torch.finfo(q.dtype).min  # a finite mask must not round to -inf
        bias = torch.where(bias == -torch.inf, bias, bias.clamp(min=lowest)).to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, bias, 0.0, causal, scale=scale)


def _get_dense_operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
    dropout_scale: float,
    causal: bool,
) -> RowAttention:
    return RowAttention(
        to_head_major(q, lengths) * scale,
        to_head_major(k, key_lengths),
        to_head_major(v, key_lengths),
        torch.arange(q.shape[1], device=q.device).view(1, 1, -1),
        bias,
        dropout_mask,
        dropout_scale,
        causal,
        lengths,
        key_lengths,
        zeroes_masked_rows=bias is not None or lengths is not None,
    )


def _expand_dropout_seed(dropout_mask: Tensor | None, q: Tensor, k: Tensor, dropout_scale: float) -> Tensor | None:
    """The call has a seed in place of a mask if it was meant for a kernel that failed to build."""
    if dropout_mask is None:
        return None
    scores = q.new_empty(()).expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    return get_dropout_mask(dropout_mask, scores, dropout_scale)


def _get_dense_sample_size(q: Tensor, k: Tensor) -> int:
    return max(get_sample_size(q), get_sample_size(k), q.shape[2] * q.shape[1] * k.shape[1])


def _supports_cpu_flash(q: Tensor, k: Tensor, v: Tensor, *options: Tensor | None) -> bool:
    """`options` are the bias, the dropout mask and the lengths."""
    has_plain_layout = all(x.stride(3) == 1 and x.dtype == q.dtype for x in (q, k, v)) and q.shape[3] == v.shape[3]
    return q.is_cpu and has_plain_layout and all(option is None for option in options)


_DENSE_OPERAND_AXES = (SERIES_AXIS, SERIES_AXIS, SERIES_AXIS, ROWS_AXIS, ROWS_AXIS, NO_AXIS, NO_AXIS)


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    scale: float,
    dropout_scale: float,
    causal: bool,
    lengths: Tensor | None,
    key_lengths: Tensor | None,
) -> tuple[Tensor, SavedTensors]:
    def compute_slice(out: Tensor, *operands: Any) -> None:
        out.transpose(1, 2).copy_(_get_dense_operands(*operands, scale, dropout_scale, causal).compute_output())  # type: ignore[call-arg]

    if _supports_cpu_flash(q, k, v, bias, dropout_mask, lengths, key_lengths):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        out, logsumexp = _compat.cpu_flash_attention(*heads, 0.0, causal, scale=scale)
        return out.transpose(1, 2).contiguous().detach(), (logsumexp.contiguous(),)
    saved_tensors = (allocate_logsumexp(q, (q.shape[0], q.shape[2], q.shape[1])),)
    if dropout_mask is None and lengths is None and key_lengths is None:
        out = fused_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, scale, causal)
        return out.transpose(1, 2).contiguous().detach(), saved_tensors
    out = allocate_result(v, (*q.shape[:3], v.shape[3]))
    operands = (q, k, v, bias, _expand_dropout_seed(dropout_mask, q, k, dropout_scale), lengths, key_lengths)
    lanes = Lanes((SERIES_AXIS, *_DENSE_OPERAND_AXES))
    map_batch(compute_slice, out, *operands, sample_size=_get_dense_sample_size(q, k), lanes=lanes)
    return out, saved_tensors


def dense_attention_backward(
    grad: Tensor,
    saved_tensors: SavedTensors,
    needs_input_grad: Sequence[bool],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    scale: float,
    dropout_scale: float,
    causal: bool,
    lengths: Tensor | None,
    key_lengths: Tensor | None,
) -> Gradients:
    def compute_slice(grad: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, *operands: Any) -> tuple[Tensor | None]:
        attention = _get_dense_operands(*operands, scale, dropout_scale, causal)  # type: ignore[call-arg]
        score_grads, value_grads = attention.compute_gradients(to_head_major(grad, attention.lengths))
        torch.mul(score_grads @ attention.keys, scale, out=dq.transpose(1, 2))
        dk.transpose(1, 2).copy_(score_grads.mT @ attention.q_rows)
        dv.transpose(1, 2).copy_(value_grads)
        return (score_grads if needs_input_grad[3] else None,)

    out, logsumexp = saved_tensors
    is_flash_supported = _supports_cpu_flash(q, k, v, bias, dropout_mask, lengths, key_lengths)
    if is_flash_supported and logsumexp.abs().max() <= _MAX_FLASH_LOGSUMEXP:
        heads = (x.transpose(1, 2) for x in (grad, q, k, v, out))
        grads = _compat.cpu_flash_attention_backward(*heads, logsumexp, 0.0, causal, scale=scale)
        return tuple(x.transpose(1, 2) for x in grads)
    dq, dk, dv = (allocate_result(x, x.shape) for x in (q, k, v))
    operands = (q, k, v, bias, _expand_dropout_seed(dropout_mask, q, k, dropout_scale), lengths, key_lengths)
    lanes = Lanes((*[SERIES_AXIS] * 4, *_DENSE_OPERAND_AXES), (ROWS_AXIS,))
    sample_size = 2 * _get_dense_sample_size(q, k)
    (dbias,) = map_batch(compute_slice, grad, dq, dk, dv, *operands, sample_size=sample_size, lanes=lanes)
    return dq, dk, dv, dbias
