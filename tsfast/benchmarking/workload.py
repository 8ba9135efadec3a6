"""What a benchmark runs: a workload, its variant, and the parity check that precedes any timing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tsfast.benchmarking.memory import GPU_WARMUP_CALL_COUNT
from tsfast.cuda_graphs import use_cuda_graphs
from tsfast.ops.backend import use_backend

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MODES = ("train", "infer")
# Dynamo recompiles stock code for each new delay that it reads from a tensor, up to its limit of 8 per frame.
_COMPILED_WARMUP_CALL_COUNT = 20
_ZERO_NORM_RATIO = 1e-12


class ParityError(AssertionError):
    """A result differs from the expected one by more than the tolerance."""


@dataclass(frozen=True)
class Variant:
    """How the code under test is run. Fields that are None keep the process's setting."""

    is_tsfast: bool = True
    is_stock: bool = False
    backend: str | None = None
    cuda_graphs: bool | None = None
    compile_mode: str | None = None

    @property
    def warmup_call_count(self) -> int:
        return _COMPILED_WARMUP_CALL_COUNT if self.compile_mode else GPU_WARMUP_CALL_COUNT

    def compile_module(self, module: nn.Module, options: dict[str, Any] | None = None) -> Any:
        """`module` itself, unless this variant is a compiled one."""
        if self.compile_mode is None:
            return module
        torch.compiler.reset()  # otherwise the shapes of earlier workloads would make this one dynamic
        return torch.compile(module, options=options) if options else torch.compile(module, mode=self.compile_mode)

    def bind_settings[**P, R](self, run: Callable[P, R]) -> Callable[P, R]:
        """`run`, under this variant's backend and CUDA graph setting."""

        @contextlib.contextmanager
        def apply_settings() -> Iterator[None]:
            with (
                contextlib.nullcontext() if self.backend is None else use_backend(self.backend),
                contextlib.nullcontext() if self.cuda_graphs is None else use_cuda_graphs(self.cuda_graphs),
            ):
                yield

        return run if self.backend is None and self.cuda_graphs is None else apply_settings()(run)


VARIANTS = {
    "tsfast": Variant(),
    "eager": Variant(cuda_graphs=False),
    "models": Variant(),
    "pytorch": Variant(backend="pytorch", cuda_graphs=False),
    "reference": Variant(backend="reference", cuda_graphs=False),
    "stock": Variant(is_tsfast=False, is_stock=True),
    "sdpa": Variant(is_tsfast=False),
    "compiled_tsfast": Variant(compile_mode="default"),
    "compiled_reference": Variant(is_tsfast=False, backend="reference", compile_mode="default"),
    "compiled_stock": Variant(is_tsfast=False, is_stock=True, compile_mode="default"),
    "reduce_overhead_stock": Variant(is_tsfast=False, is_stock=True, compile_mode="reduce-overhead"),
}


@dataclass(frozen=True)
class Workload:
    """`run(*generate_inputs(seed))` is the timed call.

    `check_parity()` raises `ParityError`, or returns the largest relative error, or None if nothing was compared.
    `min_traffic_bytes` is what any implementation must read and write. `model` is the module that may be replayed.
    """

    run: Callable[..., Any]
    generate_inputs: Callable[[int], tuple[Any, ...]]
    check_parity: Callable[[], float | None]
    min_traffic_bytes: int | None = None
    warmup_call_count: int = GPU_WARMUP_CALL_COUNT
    model: nn.Module | None = None


def require_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    """Returns the largest error: the norm of a result's difference over the norm of the expected tensor.

    A result that is zero in theory, such as the seasonal part at length 1, is measured against the largest result.
    """
    if len(actual) != len(expected):
        raise ParityError(f"expected {len(expected)} results, got {len(actual)}")
    norms = [float(result.double().norm()) for result in expected]
    errors = []
    for index, (actual_result, expected_result) in enumerate(zip(actual, expected, strict=True)):
        if actual_result.shape != expected_result.shape:
            shapes = f"{list(actual_result.shape)}, expected {list(expected_result.shape)}"
            raise ParityError(f"result {index} has shape {shapes}")
        difference = float((actual_result.double() - expected_result).norm())
        error = difference / (norms[index] if norms[index] > _ZERO_NORM_RATIO * max(norms) else max(norms) or 1.0)
        if not error <= tolerance:
            raise ParityError(f"result {index} has relative error {error:.1e}, above the tolerance {tolerance:.0e}")
        errors.append(error)
    return max(errors)


def require_finite(results: Sequence[Tensor]) -> None:
    for index, result in enumerate(results):
        if not result.isfinite().all():
            raise ParityError(f"result {index} is not finite")
