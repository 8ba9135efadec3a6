"""Projections around ProbSparse or dense attention."""

from typing import Any

import torch
from torch import Tensor, nn

from tsfast.nn import children
from tsfast.nn.operator import AttentionOperator, AttentionOutput
from tsfast.nn.padding import fill_padding, get_length_keywords
from tsfast.nn.prob_attention import ProbAttention
from tsfast.nn.projections import ProjectedAttention
from tsfast.ops.attention_masks import check_attention_lengths


class AttentionLayer(ProjectedAttention):
    """Multi-head attention on [B,L,d_model]. `mix` merges heads as Informer's decoder does, scrambled with time."""

    mix = False

    def __init__(
        self,
        attention: nn.Module,
        d_model: int,
        n_heads: int,
        d_keys: int | None = None,
        d_values: int | None = None,
        mix: bool = False,
    ) -> None:
        super().__init__(d_model, n_heads, d_keys, d_values)
        self.inner_attention: Any = attention
        self.mix = mix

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
        """`lengths` and `key_lengths` [B] count the valid steps of padded inputs. The output's padding is zero."""
        self.check_inputs(queries, keys, values)
        inner, padding = self.inner_attention, get_length_keywords(lengths, key_lengths)
        if padding:
            lengths, key_lengths = check_attention_lengths(queries, keys, lengths, key_lengths)
            queries, keys, values = self.zero_input_padding(queries, keys, values, lengths, key_lengths)
        is_fusable = children.is_fusable(inner, AttentionOperator)
        q, k, v = self.project_inputs(queries, keys, values, together=is_fusable)
        if is_fusable and isinstance(inner, ProbAttention):  # it writes either layout, which saves `mix` a copy
            out, attention = inner.attend(q, k, v, attn_mask, head_major=inner.head_major != bool(self.mix), **padding)
        else:
            destationary_factors = {} if tau is None and delta is None else {"tau": tau, "delta": delta}
            out, attention = inner(q, k, v, attn_mask, **destationary_factors, **padding)
            out = out.transpose(1, 2) if self.mix else out
        del q, k, v
        if lengths is not None and getattr(inner, "head_major", False) != bool(self.mix):
            out = _compact_heads(out, lengths)
        return fill_padding(self.project_output(out, queries.shape[1]), lengths), attention


def _compact_heads(out: Tensor, lengths: Tensor) -> Tensor:
    """[B,H*L,D] from `out` [B,H,L,D]: all heads' valid steps come first, in their order without padding."""
    _, head_count, length, value_dim = out.shape
    lengths = lengths.clamp(1, length).unsqueeze(1)
    rows = torch.arange(head_count * length, device=out.device)
    source_rows = (rows // lengths).clamp(max=head_count - 1) * length + rows % lengths
    return out.flatten(1, 2).gather(1, source_rows.unsqueeze(2).expand(-1, -1, value_dim))
