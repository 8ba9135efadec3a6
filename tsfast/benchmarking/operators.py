"""Workloads for the three operators: the forward pass, and in training the gradients of all inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast import nn
from tsfast.benchmarking.workload import DTYPES, MODES, VARIANTS, Workload, require_close
from tsfast.testing import inputs, stock

# The [B,L,H,E] tensors that any implementation reads or writes, in the forward and in the backward pass.
_MIN_TENSOR_COUNTS = {"prob_attention": (4, 6), "auto_correlation": (4, 7), "decomposition": (3, 3)}
OPERATORS = tuple(_MIN_TENSOR_COUNTS)
OPERATOR_VARIANTS = (
    *("tsfast", "pytorch", "stock", "compiled_stock"),
    *("reference", "compiled_reference", "sdpa"),
)
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 3e-2}
FACTORS = {"prob_attention": 5, "auto_correlation": 3}
WINDOW = 25

type Forward = Callable[..., Any]


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    head_dim: int

    def __str__(self) -> str:
        return f"B{self.batch}-L{self.length}-H{self.heads}-E{self.head_dim}"


@dataclass(frozen=True)
class OperatorCase:
    """An operator at one shape. `host` provides the stock code, and every variant follows its conventions."""

    name: str
    shape: Shape
    dtype: str
    mode: str
    device: torch.device
    host: str | None = None

    def __post_init__(self) -> None:
        for parameter, value, choices in [
            ("operator", self.name, OPERATORS),
            ("dtype", self.dtype, tuple(DTYPES)),
            ("mode", self.mode, MODES),
        ]:
            if value not in choices:
                raise ValueError(f"{parameter} must be one of {', '.join(choices)}, got {value!r}")
        if min(self.shape) < 1:
            raise ValueError(f"shape must hold positive sizes, got {tuple(self.shape)}")

    @property
    def id(self) -> str:
        return f"{self.name}-{self.mode}-{self.dtype}-{self.shape}"

    @property
    def _is_head_major(self) -> bool:
        return self.name == "prob_attention" and self.host == "neuralforecast"

    def get_default_variants(self) -> tuple[str, ...]:
        """Without a host, the reference backend is the baseline."""
        baselines = ("stock", "compiled_stock") if self.host else ("reference", "compiled_reference")
        return ("tsfast", *baselines) if self.name == "decomposition" else ("tsfast", *baselines, "sdpa")

    def generate_inputs(self, seed: int) -> tuple[Tensor, ...]:
        """The operator's inputs, and then the gradients of its outputs."""
        generator = torch.Generator(self.device).manual_seed(seed)
        q, k, v, grad = (torch.randn(self.shape, device=self.device, generator=generator) for _ in range(4))
        if self.name == "prob_attention":
            inputs.plant_active_queries(q, k, FACTORS[self.name], generator)
            tensors = [q, k, v, grad.transpose(1, 2) if self._is_head_major else grad]
        elif self.name == "auto_correlation":
            tensors = [inputs.plant_delays(k, FACTORS[self.name], generator), k, v, grad]
        else:
            tensors = [x.flatten(2) for x in (q, k, v)]
        return tuple(x.to(DTYPES[self.dtype]).contiguous() for x in tensors)

    def _build_module(self, is_stock: bool) -> torch.nn.Module:
        if is_stock:
            module_class = stock.import_operator_class(self.name, self.host)
            return module_class(WINDOW) if self.name == "decomposition" else module_class(False, FACTORS[self.name])
        if self.name == "prob_attention":
            return nn.ProbAttention(False, FACTORS[self.name], head_major=self._is_head_major)
        if self.name == "auto_correlation":
            return nn.AutoCorrelation(False, FACTORS[self.name], short_inverse=self.host == "neuralforecast")
        return nn.SeriesDecomp(WINDOW)

    def _attend_densely(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return output if self._is_head_major else output.transpose(1, 2)

    def _build_forward(self, variant_name: str) -> Forward:
        if variant_name == "sdpa":
            return self._attend_densely
        variant = VARIANTS[variant_name]
        module = variant.compile_module(self._build_module(variant.is_stock).train(self.mode == "train"))
        if self.name == "decomposition":
            return module
        if (
            self.name == "auto_correlation" and variant.is_stock
        ):  # PyTorch has no FFT of these lengths in half precision
            return lambda q, k, v: module(q.float(), k.float(), v, None)[0]
        return lambda q, k, v: module(q, k, v, None)[0]

    def _build_run(self, implementation: str | Forward) -> Callable[..., tuple[Tensor, ...]]:
        forward = self._build_forward(implementation) if isinstance(implementation, str) else implementation
        input_count, is_training = 1 if self.name == "decomposition" else 3, self.mode == "train"

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            leaves = [x.requires_grad_(is_training) for x in tensors[:input_count]]
            result = forward(*leaves)
            outputs = (result,) if isinstance(result, Tensor) else tuple(result)
            gradients = torch.autograd.grad(outputs, leaves, tensors[input_count:]) if is_training else ()
            return *outputs, *gradients

        return VARIANTS[implementation].bind_settings(run) if isinstance(implementation, str) else run

    @functools.cached_property
    def _expected_results(self) -> list[Tensor]:
        """From the `pytorch` backend in float64, since the reference's memory is quadratic in the length."""
        results = self._build_run("pytorch")(*(x.double() for x in self.generate_inputs(0)))
        return [result.detach() for result in results]

    def build_workload(self, implementation: str | Forward) -> Workload:
        """`implementation` is the name of a variant, or a function from the operator's inputs to its outputs."""
        if isinstance(implementation, str):
            choices = [name for name in OPERATOR_VARIANTS if (name, self.name) != ("sdpa", "decomposition")]
            if implementation not in choices:
                raise ValueError(f"a variant of {self.name} is one of {', '.join(choices)}, got {implementation!r}")
        run = self._build_run(implementation)

        def check_parity() -> float | None:
            if implementation == "sdpa":  # it computes another function
                return None
            results = [result.detach() for result in run(*self.generate_inputs(0))]
            return require_close(results, self._expected_results, TOLERANCES[self.dtype])

        forward_count, backward_count = _MIN_TENSOR_COUNTS[self.name]
        tensor_count = forward_count + backward_count if self.mode == "train" else forward_count
        tensor_bytes = torch.Size(self.shape).numel() * DTYPES[self.dtype].itemsize
        return Workload(run, self.generate_inputs, check_parity, tensor_count * tensor_bytes)
