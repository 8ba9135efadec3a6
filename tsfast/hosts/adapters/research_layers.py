"""Adapters for the layers of the authors' code and its ports. They run the forward of the `tsfast.nn` layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tsfast import nn as native
from tsfast.hosts.adapter import Adapter, Options, ProbeCase, ReplayedAdapter, RunHost
from tsfast.hosts.adapters.stubs import (
    D_MODEL,
    AttentionStub,
    ElementwiseStub,
    generate_layer_cases,
    infer_call_templates,
)
from tsfast.hosts.signatures import Arguments, CallTemplate, build_call_arguments
from tsfast.nn import embedding
from tsfast.nn.children import is_fusable
from tsfast.nn.operator import AttentionOutput

_SERIES_SHAPES = (5, 23, 6), (1, 6, 1)


class _Layer(ReplayedAdapter):
    """`tsfast.nn` layers pass their masks to `_attend` unread, so a call template and its arguments replace each."""

    keywords = ("tau", "delta")
    accepts_extra_kwargs = True
    returns_tensor = False  # the host's attention returns no map, and neither does its encoder layer
    call_templates: dict[str, CallTemplate]
    native_forward: Any

    def _attend(
        self, attention: nn.Module, x: Tensor, source: Tensor, mask: tuple[CallTemplate, Arguments], **keywords: Tensor
    ) -> AttentionOutput:
        template, arguments = mask
        args, kwargs = build_call_arguments(template, {**arguments, "x": x, "source": source})
        result = attention(*args, **kwargs, **keywords)
        if self.returns_tensor:
            return result, None
        return result[0], result[1] if len(result) > 1 else None

    @classmethod
    def create_native_layer(cls, attention: Callable[[], nn.Module]) -> nn.Module:
        raise NotImplementedError

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        attributes = dict(
            cls.create_native_layer(lambda: AttentionStub(options.get("returns_tensor", False))).named_children()
        )
        attributes |= {"dropout": ElementwiseStub(2), "activation": ElementwiseStub(3)}
        attributes |= {f"decomp{i}": native.SeriesDecomp(2 * i + 1) for i in (1, 2, 3) if f"decomp{i}" in attributes}
        masks = tuple(name for name in cls.arguments if name.endswith("mask"))
        forwarded_names = [
            name for name in (*masks, *cls.keywords) if name in options["host_binding"].adapter_names.values()
        ]
        return [*generate_layer_cases(forwarded_names, attributes, has_source="source" in cls.arguments)]

    @classmethod
    def infer_options(cls, options: Options, run_host: RunHost) -> dict[str, Any]:
        return {"call_templates": infer_call_templates(cls.probe_cases(options)[0], run_host)}


class _EncoderLayer(_Layer):
    arguments = ("x", "mask")

    def fast_forward(self, x: Tensor, **arguments: Any) -> Any:
        if x.dim() != 3:
            return None
        result = self.native_forward(x, (self.call_templates["attention"], arguments))
        return result[0] if self.returns_tensor else result


class _DecoderLayer(_Layer):
    arguments = ("x", "source", "mask", "source_mask")

    def fast_forward(self, x: Tensor, source: Tensor, **arguments: Any) -> Any:
        if x.dim() != 3 or not isinstance(source, Tensor) or source.dim() != 3:
            return None
        call_templates = self.call_templates
        return self.native_forward(
            x, source, (call_templates["self_attention"], arguments), (call_templates["cross_attention"], arguments)
        )


class InformerEncoderLayer(_EncoderLayer, native.InformerEncoderLayer):
    native_forward = native.InformerEncoderLayer.forward

    @classmethod
    def create_native_layer(cls, attention: Callable[[], nn.Module]) -> nn.Module:
        return native.InformerEncoderLayer(attention(), D_MODEL, 7)


class InformerDecoderLayer(_DecoderLayer, native.InformerDecoderLayer):
    native_forward = native.InformerDecoderLayer.forward

    @classmethod
    def create_native_layer(cls, attention: Callable[[], nn.Module]) -> nn.Module:
        return native.InformerDecoderLayer(attention(), attention(), D_MODEL, 7)


class AutoformerEncoderLayer(_EncoderLayer, native.AutoformerEncoderLayer):
    native_forward = native.AutoformerEncoderLayer.forward

    @classmethod
    def create_native_layer(cls, attention: Callable[[], nn.Module]) -> nn.Module:
        return native.AutoformerEncoderLayer(attention(), D_MODEL, 7)


class AutoformerDecoderLayer(_DecoderLayer, native.AutoformerDecoderLayer):
    native_forward = native.AutoformerDecoderLayer.forward

    @classmethod
    def create_native_layer(cls, attention: Callable[[], nn.Module]) -> nn.Module:
        return native.AutoformerDecoderLayer(attention(), attention(), D_MODEL, 5, 7)


class _SingleInputAdapter(Adapter):
    """A module with one [B,L,C] input, whose forward a `tsfast.nn` module reproduces."""

    native_forward: Any

    def fast_forward(self, x: Tensor) -> Any:
        return self.native_forward(x) if x.dim() == 3 and x.numel() > 0 else None

    @classmethod
    def create_probe_attributes(cls, channels: int) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        return [ProbeCase({"x": torch.randn(shape)}, cls.create_probe_attributes(shape[2])) for shape in _SERIES_SHAPES]


class DistillingLayer(_SingleInputAdapter, ReplayedAdapter, native.DistillingLayer):
    native_forward = native.DistillingLayer.forward

    @classmethod
    def create_probe_attributes(cls, channels: int) -> dict[str, Any]:
        return dict(native.DistillingLayer(channels).named_children(), activation=ElementwiseStub(3))


class SeasonalNorm(_SingleInputAdapter, native.SeasonalNorm):
    native_forward = native.SeasonalNorm.forward

    @classmethod
    def create_probe_attributes(cls, channels: int) -> dict[str, Any]:
        return {"layernorm": nn.LayerNorm(channels)}


class ValueEmbedding(_SingleInputAdapter, embedding.ValueEmbedding):
    native_forward = embedding.ValueEmbedding.forward

    @classmethod
    def create_probe_attributes(cls, channels: int) -> dict[str, Any]:
        return dict(embedding.ValueEmbedding(channels, 7).named_children())


def _create_position_table(is_trainable: bool) -> Tensor:
    table = torch.randn(1, 30, 7)
    return nn.Parameter(table) if is_trainable else table


class PositionTable(_SingleInputAdapter):
    """No faster than the host's. Being patched tells the embedding that it reads only its input's length."""

    detaches_table = False  # the host stops the table's gradient, so a trainable table goes to its code
    pe: Tensor

    def native_forward(self, x: Tensor) -> Tensor | None:
        return None if self.detaches_table and self.pe.requires_grad else self.pe[:, : x.shape[1]]

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        attributes = {"pe": _create_position_table(is_trainable=not options.get("detaches_table"))}
        return [ProbeCase({"x": torch.randn(shape)}, attributes) for shape in _SERIES_SHAPES]


class _PositionTableStub(PositionTable):
    forward = fusable_forward = PositionTable.native_forward

    def __init__(self, is_trainable: bool) -> None:
        super().__init__()
        self.pe = _create_position_table(is_trainable)


class SeriesEmbedding(Adapter, native.SeriesEmbedding):
    arguments = ("x", "x_mark")
    # What `position_embedding` must be. It is "any" module if the host calls it on `x` and keeps its gradient, a
    # patched "table" if the host calls it on another tensor of that length, and a "constant table" if it also detaches.
    position_kind = "any"

    def fast_forward(self, x: Tensor, x_mark: Tensor | None) -> Tensor | None:
        if x.dim() != 3 or not self._supports_position_embedding():
            return None
        if x_mark is None and self.temporal_embedding is not None:  # some hosts allow that, and the others raise
            return None
        return native.SeriesEmbedding.forward(self, x, x_mark)

    def _supports_position_embedding(self) -> bool:
        if self.position_kind == "any" or (table := self.position_embedding) is None:
            return True
        return is_fusable(table, PositionTable) and (self.position_kind == "table" or not table.pe.requires_grad)

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        position_kind = options.get("position_kind", cls.position_kind)

        def create_case(batch: int, channels: int, has_marks: bool = True, **none_children: None) -> ProbeCase:
            table = _PositionTableStub(is_trainable=position_kind == "table")
            attributes = {
                "value_embedding": embedding.ValueEmbedding(channels, 7),
                "position_embedding": nn.Linear(channels, 7) if position_kind == "any" else table,
                "temporal_embedding": nn.Linear(5, 7),
                "dropout": ElementwiseStub(2),
            }
            arguments = {
                "x": torch.randn(batch, 12, channels),
                "x_mark": torch.randn(batch, 12, 5) if has_marks else None,
            }
            return ProbeCase(arguments, attributes | none_children, optional=bool(none_children))

        return [
            create_case(5, 6),
            create_case(1, 1),
            create_case(2, 3, position_embedding=None),
            create_case(2, 3, temporal_embedding=None),
            create_case(2, 3, has_marks=False, temporal_embedding=None),
        ]
