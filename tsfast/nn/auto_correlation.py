"""Autoformer's Auto-Correlation, and the layer that wraps it."""

from typing import Any

from torch import Tensor, nn

from tsfast import ops
from tsfast.nn import children
from tsfast.nn.operator import AttentionOperator, AttentionOutput
from tsfast.nn.padding import fill_padding, get_length_keywords
from tsfast.nn.projections import ProjectedAttention
from tsfast.nn.selection import store_selection
from tsfast.ops.auto_correlation_stages import (
    DelayRule,
    Granularity,
    check_sample_lengths,
    correlate,
    has_min_length,
    require_granularity,
    should_fold_weights,
    truncate_time,
)
from tsfast.ops.projection import Affine, compose, fork_and_project, project, project_together
from tsfast.ops.validation import require_positive

_NO_MASK_REASON = "Auto-Correlation shifts the series circularly, so use lengths= for padding"


class AutoCorrelation(AttentionOperator):
    """A weighted sum of the values, rolled by the lags at which queries and keys correlate best.

    In training the batch shares its delays, unless it has `lengths` or a finer `granularity`. In eval mode each sample
    has its own. As in the original, `mask_flag`, `scale` and `attention_dropout` have no effect. `attn_mask` would have
    none either, and must be None.

    Args:
        short_inverse: at odd L, use an inverse FFT of L-1 points, as Time-Series-Library and NeuralForecast do.
        granularity: select delays for each "sample", "head" or "channel". The last is the authors' standard version.
    """

    short_inverse = False
    granularity: Granularity = "sample"

    def __init__(
        self,
        mask_flag: bool = True,
        factor: float = 1,
        scale: float | None = None,
        attention_dropout: float = 0.1,
        output_attention: bool = False,
        *,
        short_inverse: bool = False,
        granularity: Granularity = "sample",
    ) -> None:
        require_positive("factor", factor)
        require_granularity(granularity)
        super().__init__(mask_flag, factor, scale, attention_dropout, output_attention)
        self.short_inverse, self.granularity = short_inverse, granularity

    def shares_delays(self, lengths: Tensor | None, key_lengths: Tensor | None) -> bool:
        return self.training and self.granularity == "sample" and lengths is None and key_lengths is None

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any = None,
        *,
        lengths: Tensor | None = None,
        key_lengths: Tensor | None = None,
    ) -> AttentionOutput:
        """[B,L,H,E], [B,S,H,E] and [B,S,H,D] to [B,L,H,D] and the map. See `tsfast.ops.auto_correlation`."""
        self.reject_mask(attn_mask, _NO_MASK_REASON)
        options: dict[str, Any] = {"short_inverse": self.short_inverse, "lengths": lengths, "key_lengths": key_lengths}
        shared = self.shares_delays(lengths, key_lengths)
        output, selection = ops.auto_correlation(
            queries, keys, values, self.factor, shared=shared, granularity=self.granularity, **options
        )
        store_selection(self, selection)
        return output, ops.correlation_map(queries, keys, **options) if self.output_attention else None

    fusable_forward = forward


def get_score_projections(to_q: Affine, to_k: Affine, *, folded: bool, padded: bool) -> tuple[Affine | None, Affine]:
    """Query and key projections that give the layer's lag scores up to a constant. If `folded`, the first is None.

    The query bias shifts all lags equally, and so does the key bias unless the keys are `padded`. The tolerance for
    ties is relative to the largest score, so such biases are omitted whether `folded` or not. They still get a zero
    gradient, since DistributedDataParallel waits for one.
    """
    if not padded:
        to_k = _zero_bias(to_k)
    if not folded:
        return _zero_bias(to_q), to_k
    projected_count, channel_count = to_q.weight.shape  # scores are means over channels
    return None, compose(to_q.weight.T, to_k, unused_parameter=to_q.bias, scale=channel_count / projected_count)


def _zero_bias(affine: Any) -> Affine:
    return Affine(affine.weight, 0 * affine.bias)


class AutoCorrelationLayer(ProjectedAttention):
    """Auto-Correlation on [B,L,d_model]. Where all channels have the same delays, four projections fold into two."""

    def __init__(
        self, correlation: nn.Module, d_model: int, n_heads: int, d_keys: int | None = None, d_values: int | None = None
    ) -> None:
        super().__init__(d_model, n_heads, d_keys, d_values)
        self.inner_correlation: Any = correlation

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any = None,
        *,
        lengths: Tensor | None = None,
        key_lengths: Tensor | None = None,
    ) -> AttentionOutput:
        self.check_inputs(queries, keys, values)
        if lengths is not None or key_lengths is not None:
            lengths, key_lengths = check_sample_lengths(queries, keys, lengths, key_lengths)
            value_lengths = lengths if key_lengths is None else key_lengths
            queries, keys, values = self.zero_input_padding(queries, keys, values, lengths, value_lengths)
        inner = self.inner_correlation
        is_fusable = children.is_fusable(inner, AutoCorrelation)
        if is_fusable and not inner.output_attention and inner.granularity == "sample":
            modules = (self.query_projection, self.key_projection, self.value_projection, self.out_projection)
            if (projections := children.get_biased_linear_parameters(*modules)) is not None:
                inner.reject_mask(attn_mask, _NO_MASK_REASON)
                return self._correlate_fused(queries, keys, values, lengths, key_lengths, *projections), None
        heads = self.project_inputs(queries, keys, values, together=is_fusable)
        output, attention_map = inner(*heads, attn_mask, **get_length_keywords(lengths, key_lengths))
        del heads
        return fill_padding(self.project_output(output, queries.shape[1]), lengths), attention_map

    def _correlate_fused(
        self, queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor | None, key_lengths: Tensor | None,
        to_q: Affine, to_k: Affine, to_v: Affine, to_out: Any,
    ) -> Tensor:  # fmt: skip
        """The layer on the parameters of its projections, which are folded where that saves time."""
        inner, length, has_one_source = self.inner_correlation, queries.shape[1], keys is values
        has_short_keys = key_lengths is not None or not has_min_length(keys, length)
        queries = children.clone_if_frozen(queries, to_q.weight)
        keys = children.clone_if_frozen(truncate_time(keys, length), to_k.weight)
        values = keys if has_one_source else children.clone_if_frozen(truncate_time(values, length), to_v.weight)
        is_folded = should_fold_weights(keys, to_q.weight) and should_fold_weights(values, to_v.weight)
        unfolded_to_q, to_k = get_score_projections(to_q, to_k, folded=is_folded, padded=has_short_keys)
        if is_folded:  # the weights sum to 1, so the output bias passes through the aggregation unless zeros are added
            to_v = compose(to_out.weight, to_v, shift=None if has_short_keys else to_out.bias)
        if is_folded and queries is keys and has_one_source:
            queries, k, v = fork_and_project(keys, to_k, to_v)
        elif has_one_source:
            k, v = project_together(keys, to_k, to_v)
        else:
            k, v = project(keys, to_k), project(values, to_v)
        q = queries.to(k.dtype) if unfolded_to_q is None else project(queries, unfolded_to_q)
        count, shared = ops.delay_count(length, inner.factor), inner.shares_delays(lengths, key_lengths)
        rule = DelayRule(length, count, shared, inner.short_inverse, factor=inner.factor)
        output, selection = correlate(q, k, v, rule, None, lengths, key_lengths)
        store_selection(inner, selection)
        if is_folded and not has_short_keys:
            return output
        return fill_padding(output + to_out.bias.to(output.dtype) if is_folded else project(output, to_out), lengths)
