"""Informer's ProbSparse attention."""

from typing import Any

from torch import Tensor

from tsfast import ops
from tsfast.nn.operator import AttentionOperator, AttentionOutput
from tsfast.nn.padding import get_length_keywords
from tsfast.nn.selection import store_selection
from tsfast.ops.attention_masks import require_fill
from tsfast.ops.prob_attention_stages import require_measure
from tsfast.ops.validation import require_positive


class ProbAttention(AttentionOperator):
    """Attention for the queries whose scores are least uniform. The others get the mean of the values.

    With `mask_flag` it is causal, and they get the running sum. As in the original, `attention_dropout` has no
    effect. Nor would `attn_mask`, which must therefore be None.

    Args:
        scale: multiplies the scores, and defaults to 1/sqrt(E). An `nn.Parameter` with one element is trained.
        fill: `sum` or `mean`, in place of the defaults above. With `mask_flag`, `mean` is the running mean.
        eval_seed: fixes the key sample in eval mode, on every device.
        measure: `sampled` draws keys for each query, `shared` draws one set for all, and `exact` uses every key.
        head_major: return [B,H,L,D], as the ports in Autoformer, Time-Series-Library and NeuralForecast do.
        sample_on_device: draw with the device's generator, which saves a copy but changes the sample for a seed.
    """

    # Patched modules skip `__init__` and take these.
    eval_seed: int | None = None
    measure = "sampled"
    head_major = False
    sample_on_device = False
    fill: str | None = None

    def __init__(
        self,
        mask_flag: bool = True,
        factor: float = 5,
        scale: float | Tensor | None = None,
        attention_dropout: float = 0.1,
        output_attention: bool = False,
        *,
        eval_seed: int | None = None,
        measure: str = "sampled",
        head_major: bool = False,
        sample_on_device: bool = False,
        fill: str | None = None,
    ) -> None:
        require_positive("factor", factor)
        require_measure(measure)
        require_fill(fill)
        super().__init__(mask_flag, factor, scale, attention_dropout, output_attention)
        self.eval_seed = eval_seed
        self.measure = measure
        self.head_major = head_major
        self.sample_on_device = sample_on_device
        self.fill = fill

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
        padding = get_length_keywords(lengths, key_lengths)
        return self.attend(queries, keys, values, attn_mask, head_major=self.head_major, **padding)

    fusable_forward = forward

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Any, *, head_major: bool, **padding: Any
    ) -> AttentionOutput:
        self.reject_mask(attn_mask, "ProbSparse ranks and fills from every step, and `mask_flag` alone makes it causal")
        out, active = ops.prob_attention(
            queries,
            keys,
            values,
            self.factor,
            scale=self.scale,
            causal=self.mask_flag,
            fill=self.fill,
            measure=self.measure,
            seed=None if self.training else self.eval_seed,
            sample_on_device=self.sample_on_device,
            head_major=head_major,
            **padding,
        )
        store_selection(self, active)
        if not self.output_attention:
            return out, None
        attention = ops.attention_map(queries, keys, active, scale=self.scale, causal=self.mask_flag, **padding)
        return out, attention.to(values.dtype)
