"""Dense attention with the authors' interface."""

from typing import Any

import torch
from torch import Tensor

from tsfast.nn import children
from tsfast.nn.operator import AttentionOperator, AttentionOutput
from tsfast.ops.attention_masks import check_attention_lengths, split_scale, zero_padding
from tsfast.ops.full_attention import dense_attention, dense_probabilities
from tsfast.ops.validation import check_heads, require_square


class FullAttention(AttentionOperator):
    """Softmax attention over all keys.

    With `mask_flag`, `attn_mask.mask` (or a bool tensor) is true where attention is blocked, and None means causal.
    Without it, the mask is ignored.
    """

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any = None,
        tau: Any = None,
        delta: Any = None,
        *,
        lengths: Tensor | None = None,
        key_lengths: Tensor | None = None,
    ) -> AttentionOutput:
        """[B,L,H,E], [B,S,H,E] and [B,S,H,D] to [B,L,H,D] and the map. Ports pass `tau` and `delta`, unused.

        `lengths` and `key_lengths` [B] count the valid steps of padded queries and keys.
        """
        q, k, v = check_heads(queries, keys, values)
        causal, bias = bool(self.mask_flag) and attn_mask is None, None
        if causal:
            require_square(q, k)
        elif self.mask_flag:
            is_blocked = attn_mask if isinstance(attn_mask, Tensor) else attn_mask.mask
            if is_blocked.dtype != torch.bool:
                raise TypeError(f"attn_mask must be bool, true where attention is blocked, got {is_blocked.dtype}")
            bias = q.new_zeros(is_blocked.shape).masked_fill(is_blocked, -torch.inf)
        lengths, key_lengths = check_attention_lengths(q, k, lengths, key_lengths)
        q, scale = split_scale(q, self.scale, lengths)
        q, k, dropout_p, attention = q.transpose(1, 2), k.transpose(1, 2), children.get_dropout_p(self.dropout), None
        if self.output_attention or dropout_p is None:
            probabilities = dense_probabilities(q, k, bias, scale, causal, lengths, key_lengths)
            attention = children.call_dropout(self.dropout, probabilities)
            out = attention @ zero_padding(v, key_lengths).transpose(1, 2)
            out = zero_padding(out.transpose(1, 2), lengths).transpose(1, 2)  # the padding's gradient may be NaN
        else:
            out = dense_attention(
                q, k, v.transpose(1, 2), bias=bias, scale=scale, causal=causal, dropout=dropout_p,
                lengths=lengths, key_lengths=key_lengths,
            )  # fmt: skip
            # The op saves its result for the backward pass, and a hook may modify ours in place.
            out = out if children.is_unobserved(self) else out.clone()
        return out.transpose(1, 2).contiguous().to(values.dtype), attention if self.output_attention else None

    fusable_forward = forward
