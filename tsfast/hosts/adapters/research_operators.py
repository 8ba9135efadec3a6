"""Adapters for the operators of the authors' code and its ports, NeuralForecast among them."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast import nn as native
from tsfast import ops
from tsfast._compat import get_registries, is_tracing
from tsfast.hosts.adapter import Adapter, Options, ProbeCase, RunHost
from tsfast.hosts.adapters.stubs import ElementwiseStub
from tsfast.nn.operator import AttentionOutput
from tsfast.nn.selection import store_selection
from tsfast.ops import prob_attention_stages as sparse
from tsfast.ops.auto_correlation_stages import DelayRule, correlate, truncate_time
from tsfast.ops.counts import is_delay_count_unclamped

_OPTIONAL_ATTRIBUTES = {
    "mask_flag": False,
    "scale": None,
    "output_attention": None,
}  # with defaults for copies that lack them


def is_sampling_on_meta() -> bool:
    """The hosts draw their key sample on the default device. On `meta` it has no data, so their code runs."""
    return not is_tracing() and torch.get_default_device().type == "meta"


def _create_case(sizes: tuple[int, ...], value_dim: int = 0, optional: bool = False, **attributes: Any) -> ProbeCase:
    """`sizes` are B, L, S, H and E."""
    batch, length, key_count, heads, head_dim = sizes
    shapes = {
        "queries": (length, head_dim),
        "keys": (key_count, head_dim),
        "values": (key_count, value_dim or head_dim),
    }
    arguments = {name: torch.randn(batch, steps, heads, channels) / 2 for name, (steps, channels) in shapes.items()}
    defaults = {"factor": 3, "mask_flag": False, "scale": None, "output_attention": False}
    return ProbeCase(arguments, defaults | attributes, optional)


def _create_flag_cases(sizes: tuple[int, ...], **attributes: Any) -> list[ProbeCase]:
    flags = itertools.product((True, False), repeat=2)
    return [
        _create_case(sizes, mask_flag=causal, output_attention=output_attention, **attributes)
        for causal, output_attention in flags
    ]


def _convert_to_bfloat16(case: ProbeCase) -> ProbeCase:
    """If the host supports bfloat16, the dtypes of the results must agree."""
    return case._replace(arguments={name: x.bfloat16() for name, x in case.arguments.items()}, optional=True)


class Operator(Adapter):
    """Masks go to the host, since copies differ most in what they do with one."""

    arguments = ("queries", "keys", "values", "attn_mask")
    guarded_flags = ("output_attention",)  # copies rearrange or store their maps
    returns_tensor = False  # the host returns the output alone, not a tuple
    mask_flag: bool
    output_attention: bool

    def supports_call(self, batch: int, length: int, key_count: int, heads: int) -> bool:
        """False for the sizes at which the host raises, or departs from its own formula."""
        return min(batch, length, key_count) > 0

    def compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, **optional_arguments: Any
    ) -> AttentionOutput | None:
        raise NotImplementedError

    def fast_forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Any, **optional_arguments: Any
    ) -> Any:
        if attn_mask is not None or queries.dim() != 4 or keys.shape[:3] != values.shape[:3]:
            return None
        batch, length, heads, _ = queries.shape
        key_batch, key_count, key_heads, *_ = keys.shape
        if (key_batch, key_heads) != (batch, heads) or not self.supports_call(batch, length, key_count, heads):
            return None
        result = self.compute_attention(queries, keys, values, **optional_arguments)
        return result[0] if self.returns_tensor and result is not None else result

    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        present = tuple(name for name in _OPTIONAL_ATTRIBUTES if hasattr(module, name))
        if "output_attention" not in present and next(module.parameters(), None) is not None:
            return None  # such as a whole layer with a `factor`
        missing = {name: value for name, value in _OPTIONAL_ATTRIBUTES.items() if name not in present}
        return {**missing, "own_attributes": present}

    @classmethod
    def infer_options(cls, options: Options, run_host: RunHost) -> dict[str, Any]:
        _, result = run_host(cls.probe_cases(options)[0])
        inferred = {"returns_tensor": isinstance(result, Tensor)}
        if "output_attention" not in options["own_attributes"]:
            inferred["output_attention"] = isinstance(result, tuple) and len(result) > 1 and result[1] is not None
        return inferred


class ProbAttention(Operator, native.ProbAttention):
    squeezes = False  # the host drops every axis of size 1 from its sampled scores
    log1p = False
    scale: float | None  # `supports_call` leaves a tensor to the host

    def supports_call(self, batch: int, length: int, key_count: int, heads: int) -> bool:
        if not isinstance(self.factor, int) or self.factor < 1 or batch == 0 or length < 2 or key_count < 3:
            return False
        if isinstance(self.scale, Tensor) or is_sampling_on_meta():
            return False
        if (self.mask_flag and length != key_count) or (self.output_attention and length > key_count):
            return False
        return not (self.squeezes and heads == 1 and batch > 1)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Any, *, head_major: bool, **padding: Any
    ) -> AttentionOutput:
        if not self.log1p:
            return native.ProbAttention.attend(self, queries, keys, values, attn_mask, head_major=head_major, **padding)
        if any(lengths is not None for lengths in padding.values()):
            raise ValueError("lengths and key_lengths must be None for a patched operator whose counts use ln(1+L)")
        count, sample_count = (ops.sparse_count(x.shape[1], self.factor, log1p=True) for x in (queries, keys))
        rule = sparse.QueryRule(count, (queries.shape[1], sample_count), sample_on_device=self.sample_on_device)
        config = sparse.AttentionConfig(
            self.scale, causal=self.mask_flag, running_sum=self.mask_flag, head_major=head_major
        )
        out, active = sparse.compute_prob_attention(queries, keys, values, rule, config)
        return out.to(values.dtype), self._store_selection_and_get_map(queries, keys, active, self.scale)

    def _store_selection_and_get_map(
        self, queries: Tensor, keys: Tensor, active: Tensor, scale: float | None
    ) -> Tensor | None:
        store_selection(self, active)
        if not self.output_attention:
            return None
        return ops.attention_map(queries, keys, active, scale=scale, causal=self.mask_flag).to(queries.dtype)

    def compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, **optional_arguments: Any
    ) -> AttentionOutput | None:
        return self._apply_autocast_dtypes(*self.attend(queries, keys, values, None, head_major=self.head_major))

    def _apply_autocast_dtypes(self, out: Tensor, attention: Tensor | None) -> AttentionOutput:
        """CUDA's autocast promotes the host's running sum and softmax to fp32."""
        if out.is_cuda and torch.is_autocast_enabled("cuda") and out.dtype != torch.float64:
            return out.float() if self.mask_flag else out, None if attention is None else attention.float()
        return out, attention

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        # ceil(ln L) steps up between 7 and 8, 20 and 21, and 54 and 55, so an L that is off by one shows there.
        return [
            _create_case((5, 20, 54, 6, 7), 5),
            _create_case((2, 21, 21, 1, 3), factor=2, optional=bool(options.get("squeezes"))),
            *_create_flag_cases((2, 21, 21, 2, 3), factor=2),
            _create_case((1, 7, 55, 1, 1), 1, factor=5, scale=0.7, output_attention=True),
            _create_case((1, 55, 8, 2, 3), factor=5, optional=bool(options.get("output_attention"))),
            _create_case((2, 5, 5, 2, 3), mask_flag=True, scale=0.7),
            _convert_to_bfloat16(_create_case((2, 5, 5, 2, 3), mask_flag=True)),
        ]


class FlowProbAttention(ProbAttention):
    """flow-forecast's: it reads [B,L,H,E] as [B,H,L,E], swaps the two counts, and fills the lazy rows with sums."""

    head_major = True

    def _get_counts(self, length: int, key_count: int) -> tuple[int, int]:
        """The numbers of active queries and of sampled keys, which the host does not clamp."""
        return self.factor * ops.sparse_count(key_count, 1), self.factor * ops.sparse_count(length, 1)  # type: ignore[return-value]

    def supports_call(self, batch: int, length: int, key_count: int, heads: int) -> bool:
        is_supported = super().supports_call(batch, length, key_count, heads) and length > 2 and heads > 1
        return is_supported and self._get_counts(length, key_count)[0] <= length

    def compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, **optional_arguments: Any
    ) -> AttentionOutput | None:
        q, k, v = (x.reshape(x.shape[0], x.shape[2], x.shape[1], -1) for x in (queries, keys, values))
        count, sample_count = self._get_counts(q.shape[2], k.shape[2])
        rule = sparse.QueryRule(count, (q.shape[2], sample_count), sample_on_device=self.sample_on_device)
        config = sparse.AttentionConfig(self.scale, causal=self.mask_flag, head_major=True)
        out, active = sparse.compute_prob_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), rule, config
        )
        store_selection(self, active)
        is_active = active.new_zeros(out.shape[:3], dtype=torch.bool).scatter(2, active, True)
        return torch.where(is_active[..., None], out, v.cumsum(3) if self.mask_flag else v.sum(2, keepdim=True)), None

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        return [
            _create_case((5, 20, 54, 6, 7), 5),
            _create_case((1, 55, 21, 2, 1), factor=5, scale=0.7),
            _create_case((2, 21, 21, 2, 3), factor=2, mask_flag=True),
        ]


class AutoCorrelation(Operator, native.AutoCorrelation):
    def supports_call(self, batch: int, length: int, key_count: int, heads: int) -> bool:
        if isinstance(self.factor, Tensor):
            return False
        return min(batch, key_count) > 0 and is_delay_count_unclamped(length, self.factor)

    def compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, **optional_arguments: Any
    ) -> AttentionOutput | None:
        out, attention = native.AutoCorrelation.forward(self, queries, keys, values)
        return out.to(torch.promote_types(out.dtype, torch.float32)), attention

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        # 3 ln L passes 9 between 20 and 21, so an L that is off by one shows there.
        cases = [
            _create_case((5, 21, 4, 6, 7), output_attention=True),
            _create_case((2, 20, 90, 2, 3), 5, output_attention=True),
            _create_case((1, 16, 16, 1, 1), factor=1),
            _create_case((2, 10, 8, 1, 3), factor=1.5),
            _create_case((2, 7, 7, 2, 3), factor=3),
            _convert_to_bfloat16(_create_case((2, 8, 8, 2, 3), factor=1)),
        ]
        lengths = [case.arguments["queries"].shape[1] for case in cases]
        return [
            case._replace(unreachable_bounds=(length, length - 1)) for case, length in zip(cases, lengths, strict=True)
        ]


class ChannelAutoCorrelation(AutoCorrelation):
    """A copy that calls `time_delay_agg_full`, which selects delays for each channel, in one mode or in both."""

    per_channel_modes = "both"  # or "training", or "eval"

    @property
    def granularity(self) -> Any:  # type: ignore[override]
        return "channel" if self.per_channel_modes in ("both", "training" if self.training else "eval") else "sample"

    def compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, **optional_arguments: Any
    ) -> AttentionOutput | None:
        return super().compute_attention(queries, keys, values) if values.shape[3:] == queries.shape[3:] else None

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        def match_value_dim(case: ProbeCase) -> ProbeCase:
            return case._replace(arguments={**case.arguments, "values": torch.randn_like(case.arguments["keys"])})

        return [*map(match_value_dim, super().probe_cases(options))]


class FullAttention(Operator, native.FullAttention):
    def supports_call(self, batch: int, length: int, key_count: int, heads: int) -> bool:
        if isinstance(self.scale, Tensor):  # a learned scale
            return False
        return min(batch, length, key_count) > 0 and (length == key_count or not self.mask_flag)

    def compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, **optional_arguments: Any
    ) -> AttentionOutput | None:
        return native.FullAttention.forward(self, queries, keys, values)

    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        return super().get_instance_options(module) if len(get_registries(module).modules) == 1 else None

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        dropout = ElementwiseStub(3)
        return [
            _create_case((5, 5, 23, 6, 7), 5, dropout=dropout),
            *_create_flag_cases((2, 9, 9, 2, 3), dropout=dropout),
            _create_case((1, 9, 1, 1, 1), scale=0.7, dropout=dropout),
            _create_case((2, 1, 6, 2, 3), scale=0.7, dropout=dropout),
            _create_case((2, 5, 5, 2, 3), mask_flag=True, scale=0.7, dropout=dropout),
        ]


class _Destationary(Operator):
    """The Non-stationary Transformer's operators turn their scores into tau * scores + delta."""

    keywords = ("tau", "delta")

    def compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, **optional_arguments: Any
    ) -> AttentionOutput | None:
        tau, delta, batch = optional_arguments["tau"], optional_arguments["delta"], queries.shape[0]
        if tau is None and delta is None:
            return super().compute_attention(queries, keys, values)
        if tau is not None and tau.shape != (batch, 1):
            return None
        if delta is not None and delta.shape != (batch, self._get_score_count(queries.shape[1], keys.shape[1])):
            return None
        scaled = queries if tau is None else queries * tau[..., None, None].to(queries.dtype)
        return self._compute_shifted(queries, scaled, keys, values, delta)

    @classmethod
    def _get_score_count(cls, length: int, key_count: int) -> int:
        return key_count

    def _compute_shifted(
        self, q: Tensor, scaled: Tensor, k: Tensor, v: Tensor, delta: Tensor | None
    ) -> AttentionOutput:
        raise NotImplementedError

    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        parameters = inspect.signature(type(module).forward).parameters
        return super().get_instance_options(module) if "tau" in parameters and "delta" in parameters else None

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        def add_factors(case: ProbeCase, *names: str) -> ProbeCase:
            (batch, length), key_count = case.arguments["queries"].shape[:2], case.arguments["keys"].shape[1]
            factors = {
                "tau": torch.rand(batch, 1) + 0.5,
                "delta": torch.randn(batch, cls._get_score_count(length, key_count)),
            }
            return case._replace(arguments={**case.arguments, **{name: factors[name] for name in names}})

        cases = super().probe_cases(options)
        cases_with_factors = [add_factors(case, "tau", "delta") for case in cases if not case.optional]
        return [*cases_with_factors, add_factors(cases[0], "tau"), add_factors(cases[0], "delta"), *cases]


def _append_key_bias(q: Tensor, k: Tensor, delta: Tensor | None) -> tuple[Tensor, Tensor]:
    """Queries and keys whose scores are q.k + delta. Eight channels are appended, to keep tensor-core alignment."""
    if delta is None:
        return q, k
    bias = delta[..., None, None].expand(-1, -1, k.shape[2], 1).to(k.dtype)
    return F.pad(q, (0, 8), value=1.0), torch.cat([k, F.pad(bias, (0, 7))], 3)


class DestationaryProbAttention(_Destationary, ProbAttention):
    def _compute_shifted(
        self, q: Tensor, scaled: Tensor, k: Tensor, v: Tensor, delta: Tensor | None
    ) -> AttentionOutput:
        active = ops.select_queries(q, k, self.factor, sample_on_device=self.sample_on_device)
        scale, (q, k) = sparse.get_softmax_scale(self.scale, q.shape[3]), _append_key_bias(scaled, k, delta)
        out = ops.sparse_attention(q, k, v, active, scale=scale, causal=self.mask_flag, head_major=self.head_major)
        return self._apply_autocast_dtypes(out, self._store_selection_and_get_map(q, k, active, scale))


class DestationaryFullAttention(_Destationary, FullAttention):
    def _compute_shifted(
        self, q: Tensor, scaled: Tensor, k: Tensor, v: Tensor, delta: Tensor | None
    ) -> AttentionOutput:
        padded_queries, k = _append_key_bias(scaled, k, delta)
        if not self.scale:  # the default scale must follow the original head_dim
            padded_queries = padded_queries * (padded_queries.shape[3] / q.shape[3]) ** 0.5
        return native.FullAttention.forward(self, padded_queries, k, v)


class DestationaryAutoCorrelation(_Destationary, AutoCorrelation):
    short_inverse = True

    @classmethod
    def _get_score_count(cls, length: int, key_count: int) -> int:
        return length - length % 2

    def _compute_shifted(
        self, q: Tensor, scaled: Tensor, k: Tensor, v: Tensor, delta: Tensor | None
    ) -> AttentionOutput:
        length, attention = q.shape[1], None
        rule = DelayRule(length, ops.delay_count(length, self.factor), self.training, short_inverse=True)
        out, delays = correlate(scaled, truncate_time(k, length), truncate_time(v, length), rule, lag_bias=delta)
        store_selection(self, delays)
        if self.output_attention:
            attention = ops.correlation_map(scaled, k, short_inverse=True)
            attention = attention if delta is None else attention + delta[..., None, None]
        return out.to(torch.promote_types(out.dtype, torch.float32)), attention
