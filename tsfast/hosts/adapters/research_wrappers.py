"""Adapters for the projections around an operator. They fuse only while it is patched and has no hooks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import nn as native
from tsfast.hosts.adapter import Adapter, Dialect, Options, ProbeCase, is_module_patched
from tsfast.hosts.adapters.research_operators import ChannelAutoCorrelation, Operator
from tsfast.nn.children import is_fusable
from tsfast.nn.projections import ProjectedAttention


class _OperatorStub(Operator):
    """A tsfast operator that counts as patched, so that a probed wrapper takes its fused path."""

    native_forward: Any

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None for value in (*args, *kwargs.values())):
            raise TypeError("the operator got further arguments")
        result = self.native_forward(queries, keys, values)
        return result[0] if self.returns_tensor else result

    fusable_forward = forward


class _ProbAttentionStub(_OperatorStub, native.ProbAttention):
    native_forward = native.ProbAttention.forward


class _AutoCorrelationStub(_OperatorStub, native.AutoCorrelation):
    native_forward = native.AutoCorrelation.forward


class _Wrapper(Adapter, ProjectedAttention):
    arguments = Operator.arguments
    returns_tensor = False
    inner_name: str
    native_forward: Any
    stub_class: type[Any]

    def fast_forward(self, queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Any) -> Any:
        inner = getattr(self, self.inner_name)
        if attn_mask is not None or not is_fusable(inner, Operator) or inner.returns_tensor != self.returns_tensor:
            return None
        if not (queries.dim() == keys.dim() == 3 and queries.shape[0] == keys.shape[0]):
            return None
        if not inner.supports_call(queries.shape[0], queries.shape[1], keys.shape[1], self.n_heads):
            return None
        if self.returns_tensor:
            out = inner(*self.project_inputs(queries, keys, values, together=True), None)
            return self.project_output(out, queries.shape[1])
        return self.native_forward(queries, keys, values, None)

    @classmethod
    def get_skip_reason(cls, module: Any, dialect: Dialect, options: Options) -> str | None:
        inner = getattr(module, dialect.renamed.get(cls.inner_name, cls.inner_name))
        is_patched = isinstance(inner, Operator) and is_module_patched(inner)
        return None if is_patched else f"it wraps {type(inner).__name__}, which is not patched"

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        def create_case(
            batch: int, length: int, key_count: int, heads: int, head_dims: tuple[int, int], mix: bool
        ) -> ProbeCase:
            inner = cls.stub_class(False, 2, output_attention=length == key_count)
            inner.returns_tensor = options.get("returns_tensor", False)
            attributes: dict[str, nn.Module | int] = dict(ProjectedAttention(7, heads, *head_dims).named_children())
            attributes |= {
                cls.inner_name: inner,
                "n_heads": heads,
                "d_k": head_dims[0],
                "d_v": head_dims[1],
                "mix": mix,
            }
            lengths = {"queries": length, "keys": key_count, "values": key_count}
            return ProbeCase({name: torch.randn(batch, count, 7) for name, count in lengths.items()}, attributes)

        return [
            create_case(5, 14, 9, 6, (5, 5), True),
            create_case(2, 9, 9, 2, (3, 5), False),
            create_case(1, 6, 25, 1, (1, 1), False),
        ]


class AttentionLayer(_Wrapper, native.AttentionLayer):
    inner_name = "inner_attention"
    native_forward = native.AttentionLayer.forward
    stub_class = _ProbAttentionStub


class AutoCorrelationLayer(_Wrapper, native.AutoCorrelationLayer):
    inner_name = "inner_correlation"
    native_forward = native.AutoCorrelationLayer.forward
    stub_class = _AutoCorrelationStub

    def fast_forward(self, queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Any) -> Any:
        if isinstance(self.inner_correlation, ChannelAutoCorrelation):  # which needs values as wide as the queries
            widths = [
                getattr(linear, "out_features", None) for linear in (self.query_projection, self.value_projection)
            ]
            if widths[0] != widths[1]:
                return None
        return super().fast_forward(queries, keys, values, attn_mask)
