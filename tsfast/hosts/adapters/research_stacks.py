"""Adapters for the encoder and decoder stacks of the authors' code and its ports, which end in an `nn.LayerNorm`.

The ports differ in what their loops pass to each layer, and the loops cost no device time. So the host's own forward
runs, on a shallow copy of the stack whose `norm` is tsfast's op. The `nn.LayerNorm` keeps its class.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tsfast.hosts.adapter import Options, ProbeCase, ReplayedAdapter, RunHost, is_module_patched
from tsfast.hosts.adapters.stubs import D_MODEL, ElementwiseStub, generate_layer_cases
from tsfast.hosts.signatures import bind_arguments
from tsfast.nn.children import call_layer_norm


class _LayerStub(nn.Module):
    def __init__(self, returns_map: bool) -> None:
        super().__init__()
        self.returns_map = returns_map

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (x.sin(), x.sum(2)) if self.returns_map else x.sin()


class _Stack(ReplayedAdapter):
    keywords = ("tau", "delta")
    layers_attribute: ClassVar[str]

    def try_fast_forward(self, args: Sequence[Any], kwargs: Mapping[str, Any], **adapter_kwargs: Any) -> Any:
        if bind_arguments(self.host_binding, args, kwargs, accepts_extra_kwargs=False) is None:
            return None  # an argument that no probe sets may reach code that the audit has not seen
        stack, norm = self, self.norm
        if isinstance(norm, nn.Module) and not torch.compiler.is_compiling():  # the compiler fuses the norm itself
            stack = object.__new__(self.host_class)  # type: ignore[assignment]
            vars(stack).update(vars(self), norm=functools.partial(call_layer_norm, norm))
        return self.host_class.forward(stack, *args, **kwargs)

    @classmethod
    def get_instance_options(cls, module: Any) -> dict[str, Any] | None:
        layers = getattr(module, cls.layers_attribute)
        has_patched_layer = isinstance(layers, nn.ModuleList) and any(map(is_module_patched, layers))
        return {} if has_patched_layer and type(module.norm) is nn.LayerNorm else None

    @classmethod
    def create_probe_attributes(cls, options: Options) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def infer_options(cls, options: Options, run_host: RunHost) -> dict[str, Any]:
        """The adapter calls the host's forward, so that runs alone first: its exceptions are not internal errors."""
        for case in cls.probe_cases(options):
            run_host(case)
        return {}

    @classmethod
    def probe_cases(cls, options: Options) -> Sequence[ProbeCase]:
        """Every forwarded argument with and without a value, and every optional child present and None."""
        attributes = cls.create_probe_attributes(options) | {"norm": nn.LayerNorm(D_MODEL)}
        names = [name for name in options["host_binding"].adapter_names.values() if name not in ("x", "source")]
        cases = [*generate_layer_cases(names, attributes, has_source="source" in cls.arguments)]
        optional_children = [name for name in attributes if name != cls.layers_attribute]
        return cases + [ProbeCase(cases[0].arguments, attributes | {name: None}) for name in optional_children]


class Encoder(_Stack):
    arguments = ("x", "mask")
    layers_attribute = "attn_layers"

    @classmethod
    def create_probe_attributes(cls, options: Options) -> dict[str, Any]:
        return {
            "attn_layers": nn.ModuleList([_LayerStub(returns_map=not options["returns_tensor"]) for _ in range(3)]),
            "conv_layers": nn.ModuleList([ElementwiseStub(2), ElementwiseStub(3)]),
        }


class Decoder(_Stack):
    arguments = ("x", "source", "mask", "source_mask")
    layers_attribute = "layers"

    @classmethod
    def create_probe_attributes(cls, options: Options) -> dict[str, Any]:
        layers = nn.ModuleList([_LayerStub(returns_map=False) for _ in range(3)])
        return {"layers": layers, "projection": nn.Linear(D_MODEL, 5)}
