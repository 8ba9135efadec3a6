"""Adapters for the encoder and decoder layers of Hugging Face's Informer and Autoformer."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsfast import nn as native
from tsfast.cuda_graphs import call_with_replay
from tsfast.hosts.adapter import Adapter, Options, ProbeCase, ReplayedAdapter, RunHost, may_replay
from tsfast.hosts.adapters import huggingface_cache
from tsfast.hosts.adapters.huggingface_attention import Attention, is_too_small_for_informer
from tsfast.hosts.adapters.huggingface_cache import has_deprecated_cache
from tsfast.hosts.adapters.stubs import (
    D_MODEL,
    AttentionStub,
    ElementwiseStub,
    generate_layer_cases,
    infer_call_templates,
)
from tsfast.hosts.signatures import Arguments, CallTemplate, build_call_arguments
from tsfast.hosts.verification.allowlist import get_defining_module
from tsfast.nn import children
from tsfast.nn.residuals import Update, add_and_decompose, add_and_normalize
from tsfast.ops.dropout import apply_dropout
from tsfast.ops.feed_forward import FeedForward


def _get_gelu_forward() -> Any:
    """The forward of transformers' module for `F.gelu`, or None if it has been replaced."""
    gelu_class = getattr(sys.modules.get("transformers.activations"), "GELUActivation", None)
    return (
        gelu_class.forward
        if gelu_class is not None and get_defining_module(gelu_class.forward) == gelu_class.__module__
        else None
    )


def _clamp_overflow(x: Tensor) -> Tensor:
    """The encoder layers clamp an fp16 result if any of it is not finite. This does not synchronise."""
    if x.dtype != torch.float16:
        return x
    limit = torch.finfo(x.dtype).max - 1000
    return torch.where(x.isfinite().all(), x, x.clamp(-limit, limit))


class _Layer(ReplayedAdapter):
    keywords = (
        "cache",
        "past_key_values",
        "use_cache",
        "cache_position",
        "layer_head_mask",
        "cross_attn_layer_head_mask",
    )
    accepts_extra_kwargs = True
    extra_allowed_names = "dropout"
    returns_tuple = False  # as before transformers 5
    call_templates: dict[str, CallTemplate]
    gelu_forward: Any
    dropout: Any
    activation_dropout: float
    activation_fn: Any
    self_attn: Any
    self_attn_layer_norm: Any
    final_layer_norm: Any
    fc1: Any
    fc2: Any
    decomp1: Any
    decomp2: Any

    def _get_dropout_p(self) -> float:
        return self.dropout if self.training else 0.0

    def _attend(self, name: str, x: Tensor, arguments: Arguments) -> Tensor:
        attention, result = getattr(self, name), None
        args, kwargs = build_call_arguments(self.call_templates[name], {**arguments, "x": x})
        if children.is_fusable(attention, Attention):  # transformers collects maps with hooks, and there are none
            result = attention.try_fast_forward(args, kwargs, with_map=False)
        return (attention(*args, **kwargs) if result is None else result)[0]

    def _get_activation_name(self) -> str | None:
        """ "relu" or "gelu" if the activation module is an unmodified one of these."""
        activation = self.activation_fn
        if children.is_unmodified(activation, nn.ReLU):
            return "relu"
        is_gelu = getattr(activation, "act", None) is F.gelu and type(activation).forward is type(self).gelu_forward
        return "gelu" if is_gelu and children.is_unobserved(activation) else None

    def fast_forward(self, x: Tensor, **arguments: Any) -> Any:
        if x.dim() != 3 or has_deprecated_cache(arguments["extra_kwargs"]):
            return None
        result = self._finish_layer(x, self._attend("self_attn", x, arguments), arguments)
        return (result,) if self.returns_tuple else result

    def _finish_layer(self, x: Tensor, update: Tensor, arguments: Arguments) -> Any:
        raise NotImplementedError

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        attributes = {
            **{f"{name}_layer_norm": nn.LayerNorm(D_MODEL) for name in ("self_attn", "encoder_attn", "final")},
            **{f"decomp{i}": native.SeriesDecomp(2 * i + 1) for i in (1, 2, 3)},
            "self_attn": AttentionStub(),
            "encoder_attn": AttentionStub(),
            "fc1": nn.Linear(D_MODEL, 7),
            "fc2": nn.Linear(7, D_MODEL),
            "trend_projection": nn.Conv1d(D_MODEL, 5, 3, padding=1, padding_mode="circular"),
            "activation_fn": ElementwiseStub(3),
            "dropout": 0.25,
            "activation_dropout": 0.4,
        }
        forwarded_names = [
            name for name in options["host_binding"].adapter_names.values() if name not in ("x", "source")
        ]
        cases = [*generate_layer_cases(forwarded_names, attributes, has_source="source" in cls.arguments)]
        return [*cases, cases[2]._replace(attributes=attributes | {"dropout": 0.0, "activation_dropout": 0.0})]

    @classmethod
    def infer_options(cls, options: Options, run_host: RunHost) -> dict[str, Any]:
        return {
            "call_templates": infer_call_templates(cls.probe_cases(options)[0], run_host),
            "gelu_forward": _get_gelu_forward(),
        }

    def _create_feed_forward_update(self, x: Tensor) -> Update:
        first, second = children.get_linear_parameters(self.fc1), children.get_linear_parameters(self.fc2)
        activation, dropout_p = self._get_activation_name(), self.activation_dropout if self.training else 0.0
        if first is None or second is None or activation is None:
            hidden = self.activation_fn(children.call_linear(self.fc1, x))
            return children.call_linear(self.fc2, apply_dropout(hidden, dropout_p))
        return FeedForward(first, second, activation, dropout_p)


class _OverflowStub(nn.Module):
    """Replaces the last norm, and returns an fp16 tensor that contains `value`."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self.value = value

    def forward(self, x: Tensor) -> Tensor:
        return x.new_tensor([self.value, 65504, -65504], dtype=torch.float16)


class _EncoderLayer(_Layer):
    arguments = ("x", "mask")
    extra_allowed_names = "dropout float16 finfo isfinite isinf isnan any all clamp"

    def _finish_layer(self, x: Tensor, update: Tensor, arguments: Arguments) -> Tensor:
        return _clamp_overflow(
            self._apply_feed_forward(add_and_normalize(self.self_attn_layer_norm, x, update, self._get_dropout_p()))
        )

    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        *cases, last = super().probe_cases(options)
        norms = map(_OverflowStub, (0, torch.inf, torch.nan))
        return [
            *cases,
            last,
            *(last._replace(attributes={**last.attributes, "final_layer_norm": norm}) for norm in norms),
        ]


class InformerEncoderLayer(_EncoderLayer):
    is_too_small = is_too_small_for_informer

    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        return add_and_normalize(self.final_layer_norm, x, self._create_feed_forward_update(x), self._get_dropout_p())


class AutoformerEncoderLayer(_EncoderLayer):
    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        x = self.decomp1(x)[0]
        x, _ = add_and_decompose(
            self.decomp2, x, self._create_feed_forward_update(x), self._get_dropout_p(), with_trend=False
        )
        return self.final_layer_norm(x)


def _forward_with_private_cache(layer: "_DecoderLayer", cache_keyword: str, /, *args: Any, **kwargs: Any) -> Any:
    """The layer's result, and the entries that it adds to an empty cache."""
    cache = huggingface_cache.create_encoder_decoder_cache()
    result = Adapter.forward(layer, *args, **kwargs | {cache_keyword: cache})
    return result, huggingface_cache.clone_layer_entries(cache, layer.get_cache_indices())


class _DecoderLayer(_Layer):
    arguments = ("x", "mask", "source", "source_mask")
    encoder_attn: Any
    encoder_attn_layer_norm: Any

    def get_cache_indices(self) -> tuple[int, int]:
        return self.self_attn.layer_idx, self.encoder_attn.layer_idx

    def dispatch_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A graph cannot take a cache object, which the host passes even in training. So it is filled afterwards."""
        keyword = next((name for name in huggingface_cache.CACHE_KEYWORDS if kwargs.get(name) is not None), None)
        if keyword is None or not self._can_defer_cache(keyword, args, kwargs):
            return super().dispatch_call(args, kwargs)
        cache = kwargs.pop(keyword)
        result, entries = call_with_replay(self, _forward_with_private_cache, (keyword, *args), kwargs)
        huggingface_cache.store_layer_entries(cache, self.get_cache_indices(), entries)
        return result

    def _can_defer_cache(self, keyword: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """No code but the adapters' may see the cache, and it must hold nothing for this layer yet."""
        return (
            may_replay(args[0] if args else kwargs.get(self.host_binding.positional[0]))
            and keyword in self.host_binding.adapter_names
            and self.check_guards()
            and children.is_fusable(self.self_attn, Attention)
            and children.is_fusable(self.encoder_attn, Attention)
            and huggingface_cache.is_layer_empty(kwargs[keyword], self.get_cache_indices())
        )

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        cases = super().probe_cases(options)
        return [*cases, cases[0]._replace(arguments={**cases[0].arguments, "source": None})]


class InformerDecoderLayer(_DecoderLayer):
    is_too_small = is_too_small_for_informer

    def _finish_layer(self, x: Tensor, update: Tensor, arguments: Arguments) -> Tensor:
        x = add_and_normalize(self.self_attn_layer_norm, x, update, self._get_dropout_p())
        if arguments["source"] is not None:
            x = add_and_normalize(
                self.encoder_attn_layer_norm, x, self._attend("encoder_attn", x, arguments), self._get_dropout_p()
            )
        return add_and_normalize(self.final_layer_norm, x, self._create_feed_forward_update(x), self._get_dropout_p())


class AutoformerDecoderLayer(_DecoderLayer):
    decomp3: Any
    trend_projection: Any

    def _finish_layer(self, x: Tensor, update: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        dropout_p = self._get_dropout_p()
        x, trend = add_and_decompose(self.decomp1, x, update, dropout_p, with_trend=True)
        x = self.self_attn_layer_norm(x)
        if arguments["source"] is not None:
            update = self._attend("encoder_attn", x, arguments)
            x, trend = add_and_decompose(self.decomp2, x, update, dropout_p, with_trend=True, running_trend=trend)
            x = self.encoder_attn_layer_norm(x)
        feed_forward = self._create_feed_forward_update(x)
        x, trend = add_and_decompose(self.decomp3, x, feed_forward, dropout_p, with_trend=True, running_trend=trend)
        return self.final_layer_norm(x), children.call_convolution(self.trend_projection, trend)
