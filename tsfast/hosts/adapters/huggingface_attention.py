"""Adapters for the attention modules of Hugging Face transformers, which own their projections."""

import itertools
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import ops
from tsfast.hosts.adapter import Adapter, Options, ProbeCase
from tsfast.hosts.adapters.huggingface_cache import (
    create_encoder_decoder_cache,
    get_attention_cache,
    has_deprecated_cache,
    is_dynamic_cache,
)
from tsfast.hosts.adapters.research_operators import is_sampling_on_meta
from tsfast.nn import children
from tsfast.nn.auto_correlation import get_score_projections
from tsfast.nn.operator import AttentionOutput
from tsfast.nn.selection import store_selection
from tsfast.ops import backend
from tsfast.ops import prob_attention_stages as sparse
from tsfast.ops.auto_correlation_stages import (
    DelayRule,
    correlate,
    correlate_channels,
    should_fold_weights,
    truncate_time,
)
from tsfast.ops.counts import is_delay_count_unclamped
from tsfast.ops.dropout import apply_dropout
from tsfast.ops.full_attention import dense_attention, dense_probabilities
from tsfast.ops.projection import project_together

_PROBE_HEAD_DIM, _PROBE_LAYER_INDEX = 5, 2
# Values at which a host's code may take another branch. One probe of each adapter has them.
_ZERO_SETTINGS: dict[str, Any] = {"dropout": 0.0, "layer_idx": 0}


def is_too_small_for_informer(module: Adapter, x: Tensor) -> bool:
    """Autoformer has no such threshold, since its tie-breaking must not depend on the batch size."""
    if backend.is_tracing() or x.dim() != 3:
        return False
    batch, length, channels = x.shape
    return backend.is_too_small(x, batch * length * max(length, channels), "layer")


class Attention(Adapter):
    arguments = ("x", "source", "cache", "mask")
    keywords = ("output_attentions", "cache_position")
    accepts_extra_kwargs = True
    extra_allowed_names = """
        EncoderDecoderCache cross_attention_cache self_attention_cache is_updated get layers keys update dropout
        ALL_ATTENTION_FUNCTIONS get_interface _attn_implementation
    """
    maps_on_request = False  # before transformers 5, the map is returned only with `output_attentions`
    num_heads: int
    head_dim: int
    layer_idx: int | None
    scaling: float
    dropout: float
    q_proj: Any
    k_proj: Any
    v_proj: Any
    out_proj: Any

    def fast_forward(
        self,
        x: Tensor,
        source: Tensor | None,
        cache: Any,
        mask: Tensor | None,
        with_map: bool = True,
        **optional_arguments: Any,
    ) -> AttentionOutput | None:
        """A patched layer discards the map, and so passes `with_map=False`."""
        if (
            x.dim() != 3
            or x.numel() == 0
            or isinstance(self.scaling, Tensor)
            or has_deprecated_cache(optional_arguments["extra_kwargs"])
        ):
            return None
        key_count = (x if source is None else source).shape[1]
        if cache is not None:
            attention_cache = get_attention_cache(cache, is_cross_attention=source is not None)
            if not is_dynamic_cache(attention_cache) or self.layer_idx is None:
                return None
            is_reused = source is not None and attention_cache is not cache and cache.is_updated.get(self.layer_idx)
            key_count = attention_cache.get_seq_length(self.layer_idx) + (0 if is_reused else key_count)
        if key_count == 0 or not self.supports_call(x, source, key_count, mask):
            return None
        with_map = with_map and (not self.maps_on_request or bool(optional_arguments.get("output_attentions")))
        out, attention = self.attend(x, source, cache, mask, with_map)
        return children.call_linear(self.out_proj, out.flatten(2)), attention

    def supports_call(self, x: Tensor, source: Tensor | None, key_count: int, mask: Tensor | None) -> bool:
        raise NotImplementedError

    def attend(
        self, x: Tensor, source: Tensor | None, cache: Any, mask: Tensor | None, with_map: bool
    ) -> AttentionOutput:
        """[B,L,H,E] and the map."""
        raise NotImplementedError

    def split_heads(self, *projected: Tensor) -> list[Tensor]:
        return [x.view(x.shape[0], x.shape[1], -1, self.head_dim) for x in projected]

    def project_inputs(self, x: Tensor, source: Tensor | None, cache: Any) -> list[Tensor]:
        """[B,L,H,E], then [B,S,H,E] twice. The cache, which is head-major, is read and extended as the host would."""
        is_cross_attention = source is not None
        attention_cache = get_attention_cache(cache, is_cross_attention)
        is_encoder_decoder = attention_cache is not cache
        if source is None:
            q, k, v = self.split_heads(*children.call_linears((self.q_proj, self.k_proj, self.v_proj), x))
        else:
            (q,) = self.split_heads(children.call_linear(self.q_proj, x))
            if is_encoder_decoder and cache.is_updated.get(self.layer_idx):
                stored = attention_cache.layers[self.layer_idx]
                return [q, stored.keys.transpose(1, 2), stored.values.transpose(1, 2)]
            k, v = self.split_heads(*children.call_linears((self.k_proj, self.v_proj), source))
        if cache is None:
            return [q, k, v]
        all_keys, all_values = attention_cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx)
        if is_encoder_decoder and is_cross_attention:
            cache.is_updated[self.layer_idx] = True
        return (
            [q, k, v] if all_keys.shape[2] == k.shape[1] else [q, all_keys.transpose(1, 2), all_values.transpose(1, 2)]
        )

    def get_dropout_p(self) -> float:
        return self.dropout if self.training else 0.0

    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        return {} if "transformers" in sys.modules else None


def _create_case(
    batch: int,
    length: int,
    source_length: int = 0,
    heads: int = 2,
    masked: bool = False,
    cache: Any = None,
    **attributes: Any,
) -> ProbeCase:
    """With `source_length`, it is cross-attention. Only the cases without a cache request the map."""
    embed_dim = heads * _PROBE_HEAD_DIM
    projections = {name: nn.Linear(embed_dim, embed_dim) for name in ("q_proj", "k_proj", "v_proj", "out_proj")}
    sizes = {"embed_dim": embed_dim, "num_heads": heads, "head_dim": _PROBE_HEAD_DIM}
    settings = {"scaling": 0.3, "dropout": 0.25, "layer_idx": _PROBE_LAYER_INDEX, "is_decoder": False}
    arguments = {
        "x": torch.randn(batch, length, embed_dim),
        "source": torch.randn(batch, source_length, embed_dim) if source_length else None,
        "cache": cache,
        "mask": torch.full((batch, 1, length, source_length or length), -1e30).triu(1) if masked else None,
        "output_attentions": cache is None,
    }
    return ProbeCase(arguments, projections | sizes | settings | attributes)


def _create_cache(length: int = 0, is_updated: bool = False) -> Any:
    """An encoder-decoder cache for a batch of two, with `length` keys and values in each part."""
    cache = create_encoder_decoder_cache()
    for part in (cache.self_attention_cache, cache.cross_attention_cache) if length else ():
        part.update(*torch.randn(2, 2, 2, length, _PROBE_HEAD_DIM), _PROBE_LAYER_INDEX)
    cache.is_updated[_PROBE_LAYER_INDEX] = is_updated
    return cache


def _create_cache_cases(**attributes: Any) -> list[ProbeCase]:
    """Each way to fill, extend and reuse a cache."""
    caches_by_source_length = {
        0: (_create_cache(), _create_cache(3, is_updated=True), _create_cache(3).self_attention_cache),
        9: (_create_cache(), _create_cache(9, is_updated=True), _create_cache().self_attention_cache),
    }
    return [
        _create_case(2, 8, source_length, cache=cache, **attributes)
        for source_length, caches in caches_by_source_length.items()
        for cache in caches
    ]


def _is_constant_bias(mask: Tensor | None, shape: tuple[int, ...]) -> bool:
    return mask is None or (mask.shape == shape and mask.is_floating_point() and not mask.requires_grad)


class DenseAttention(Attention):
    checked_attributes = ("config",)
    is_too_small = is_too_small_for_informer
    config: Any

    def supports_call(self, x: Tensor, source: Tensor | None, key_count: int, mask: Tensor | None) -> bool:
        is_eager = self.config._attn_implementation in ("eager", None)
        return is_eager and _is_constant_bias(mask, (x.shape[0], 1, x.shape[1], key_count))

    def get_guarded_values(self) -> list[tuple[Any, str]]:
        return [*super().get_guarded_values(), (self.config, "_attn_implementation")]

    def attend(
        self, x: Tensor, source: Tensor | None, cache: Any, mask: Tensor | None, with_map: bool
    ) -> AttentionOutput:
        q, k, v = (part.transpose(1, 2) for part in self.project_inputs(x, source, cache))
        if not with_map:
            out = dense_attention(q, k, v, bias=mask, scale=self.scaling, dropout=self.get_dropout_p())
            return out.transpose(1, 2), None
        attention = apply_dropout(dense_probabilities(q, k, mask, self.scaling, causal=False), self.get_dropout_p())
        return (attention @ v).transpose(1, 2), attention

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        eager: dict[str, Any] = {"config": SimpleNamespace(_attn_implementation="eager")}
        cases = [
            _create_case(5, 9, heads=5, masked=True, **eager),
            _create_case(1, 1, 7, heads=1, **eager),
            _create_case(2, 5, **eager, **_ZERO_SETTINGS),
        ]
        return [*cases, _create_case(2, 5, 23, masked=True, is_decoder=True, **eager), *_create_cache_cases(**eager)]


class ProbAttention(Attention):
    is_too_small = is_too_small_for_informer
    sample_on_device = False
    factor: int
    is_decoder: bool

    def supports_call(self, x: Tensor, source: Tensor | None, key_count: int, mask: Tensor | None) -> bool:
        batch, length, _ = x.shape
        if source is not None or not isinstance(self.factor, int) or self.factor < 1 or is_sampling_on_meta():
            return False
        if key_count != length:  # the cache holds earlier keys
            return mask is None and not self.is_decoder
        return _is_constant_bias(mask, (batch, 1, length, length))

    def attend(
        self, x: Tensor, source: Tensor | None, cache: Any, mask: Tensor | None, with_map: bool
    ) -> AttentionOutput:
        q, k, v = self.project_inputs(x, source, cache)
        length, key_count = q.shape[1], k.shape[1]
        sample_count = key_count
        if key_count != length:
            sample_count = min(length * ops.sparse_count(key_count, self.factor, log1p=True), key_count)
        # The map's rows come without their indices, so their order has to be the host's.
        count = ops.sparse_count(length, self.factor, log1p=True)
        rule = sparse.QueryRule(count, (sample_count,), sample_on_device=self.sample_on_device, in_topk_order=with_map)
        config = sparse.AttentionConfig(
            self.scaling, running_sum=self.is_decoder, bias=mask, dropout=self.get_dropout_p()
        )
        out, active = sparse.compute_prob_attention(q, k, v, rule, config)
        store_selection(self, active)
        if not with_map:
            return out, None
        is_promoted = q.is_cuda and torch.is_autocast_enabled("cuda")  # the host's softmax is fp32 there
        dtype = torch.promote_types(torch.float32 if is_promoted else q.dtype, q.dtype if mask is None else mask.dtype)
        return out, ops.active_probabilities(q, k, active, scale=self.scaling, bias=mask).to(dtype)

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        flags = itertools.product((False, True), repeat=2)
        return [
            _create_case(5, 20, heads=5, factor=2),
            *(_create_case(2, 19, masked=masked, is_decoder=is_decoder, factor=3) for masked, is_decoder in flags),
            _create_case(1, 1, heads=1, is_decoder=True, factor=5),
            _create_case(2, 9, factor=1, **_ZERO_SETTINGS),
            _create_case(2, 7, masked=True, cache=_create_cache(), is_decoder=True, factor=1),
            _create_case(2, 3, cache=_create_cache(17), factor=1),
            _create_case(2, 7, cache=_create_cache(3).self_attention_cache, factor=5),
        ]


class AutoCorrelation(Attention):
    autocorrelation_factor: float

    def supports_call(self, x: Tensor, source: Tensor | None, key_count: int, mask: Tensor | None) -> bool:
        return mask is None and is_delay_count_unclamped(x.shape[1], self.autocorrelation_factor)

    def attend(
        self, x: Tensor, source: Tensor | None, cache: Any, mask: Tensor | None, with_map: bool
    ) -> AttentionOutput:
        length, attention = x.shape[1], None
        folded = self._project_folded_inputs(x) if source is None and cache is None and not with_map else None
        if folded is None:
            q, k, v = self.project_inputs(x, source, cache)
            if length > k.shape[1]:  # the host keeps only as many query steps as the keys fall short by
                q = q[:, : length - k.shape[1]]
            k, v = truncate_time(k, length), truncate_time(v, length)
            attention = correlate_channels(q, k, length).transpose(1, 2) if with_map else None
        else:
            q, k, v = folded
        count = ops.delay_count(length, self.autocorrelation_factor)
        out, delays = correlate(q, k, v, DelayRule(length, count, shared=self.training, mixed_heads=True))
        store_selection(self, delays)
        return out, attention

    def _project_folded_inputs(self, x: Tensor) -> list[Tensor] | None:
        """Heads differ in their delays here, so only the query projection can be folded away."""
        projections = children.get_biased_linear_parameters(self.q_proj, self.k_proj, self.v_proj)
        if projections is None:
            return None
        to_q, to_k, to_v = projections
        x = children.clone_if_frozen(x, to_q.weight)
        unfolded, to_k = get_score_projections(to_q, to_k, folded=should_fold_weights(x, to_q.weight), padded=False)
        if unfolded is not None:
            return self.split_heads(*project_together(x, unfolded, to_k, to_v))
        k, v = project_together(x, to_k, to_v)
        return [x.to(k.dtype), k, *self.split_heads(v)]

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        return [
            _create_case(3, 21, 12, heads=5, autocorrelation_factor=3),
            _create_case(5, 20, 90, heads=2, autocorrelation_factor=3),
            _create_case(1, 16, heads=1, autocorrelation_factor=1.5),
            _create_case(2, 9, autocorrelation_factor=1, is_decoder=True, **_ZERO_SETTINGS),
            *_create_cache_cases(autocorrelation_factor=1),
        ]
