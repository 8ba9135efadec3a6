"""The key-value caches of Hugging Face transformers, which hold head-major tensors [B,H,S,E] for each layer."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

CACHE_KEYWORDS = ("cache", "past_key_values")  # the argument's name in recent and in earlier releases

type CacheEntry = tuple[Tensor, Tensor] | None  # one attention module's keys and values


def has_deprecated_cache(extra_kwargs: Mapping[str, Any]) -> bool:
    """True if the cache is passed under a former name, which a decorator of the host's translates."""
    return "past_key_values" in extra_kwargs or "past_key_value" in extra_kwargs


def is_encoder_decoder_cache(cache: Any) -> bool:
    return hasattr(cache, "cross_attention_cache")


def get_attention_cache(cache: Any, is_cross_attention: bool) -> Any:
    if not is_encoder_decoder_cache(cache):
        return cache
    return cache.cross_attention_cache if is_cross_attention else cache.self_attention_cache


def is_dynamic_cache(cache: Any) -> bool:
    """Other caches read further arguments in `update`."""
    return type(cache).__name__ == "DynamicCache"


def create_encoder_decoder_cache() -> Any:
    transformers = sys.modules["transformers"]
    return transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())


def _pair_with_caches(cache: Any, layer_indices: Sequence[int]) -> list[tuple[Any, int]]:
    """`layer_indices` are those of a layer's self-attention and cross-attention."""
    return list(zip((cache.self_attention_cache, cache.cross_attention_cache), layer_indices, strict=True))


def is_layer_empty(cache: Any, layer_indices: Sequence[int]) -> bool:
    """True for an encoder-decoder cache of dynamic caches that holds nothing for this layer."""
    if not is_encoder_decoder_cache(cache) or None in layer_indices or cache.is_updated.get(layer_indices[1]):
        return False
    pairs = _pair_with_caches(cache, layer_indices)
    return all(is_dynamic_cache(part) and not part.get_seq_length(index) for part, index in pairs)


def clone_layer_entries(cache: Any, layer_indices: Sequence[int]) -> list[CacheEntry]:
    return [
        (part.layers[index].keys.clone(), part.layers[index].values.clone()) if part.get_seq_length(index) else None
        for part, index in _pair_with_caches(cache, layer_indices)
    ]


def store_layer_entries(cache: Any, layer_indices: Sequence[int], entries: Sequence[CacheEntry]) -> None:
    for (part, index), entry in zip(_pair_with_caches(cache, layer_indices), entries, strict=True):
        if entry is not None:
            part.update(*entry, index)
    if entries[1] is not None:
        cache.is_updated[layer_indices[1]] = True
