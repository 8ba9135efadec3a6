"""Time workloads with pytest-benchmark's `benchmark` fixture."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tsfast.benchmarking import machine, timing
from tsfast.benchmarking.measurement import Benchmark, Measurement
from tsfast.benchmarking.operators import Forward, OperatorCase, Shape
from tsfast.benchmarking.timing import Call


def run_with_fixture(
    fixture: Any,
    benchmark: Benchmark,
    interleaved: Benchmark | None = None,
    budget_seconds: float = timing.DEFAULT_SECONDS,
) -> Measurement:
    """Time `benchmark` on pytest-benchmark's `fixture`, and add the other figures to the fixture's `extra_info`."""

    def time_rounds(call: Call, round_count: int, calls_per_round: int, after_round: Call) -> list[float]:
        fixture.pedantic(call, rounds=round_count, iterations=calls_per_round, teardown=after_round)
        return list(fixture.stats.stats.data)

    # The fixture is disabled under pytest-xdist and with --benchmark-disable.
    benchmark.measure_wall_time(interleaved, timing.time_rounds if fixture.disabled else time_rounds, budget_seconds)
    benchmark.measure_gpu_time()
    fixture.extra_info.update(
        dataclasses.asdict(benchmark.measurement), device=machine.get_device_name(benchmark.device)
    )
    return benchmark.measurement


def benchmark_operator(
    benchmark: Any,
    operator: str,
    shape: Sequence[int],
    implementation: str | Forward = "tsfast",
    *,
    dtype: str = "fp32",
    mode: str = "train",
    device: torch.device | str | None = None,
) -> Measurement:
    """Check one implementation of an operator against float64, and time it on pytest-benchmark's fixture.

    Args:
        benchmark: the fixture. Tests with the same operator, shape, dtype and mode share one of its tables.
        operator: "prob_attention", "auto_correlation" or "decomposition".
        shape: B, L, H and E.
        implementation: "tsfast", "pytorch", "reference", "compiled_reference" or "sdpa", or a function. The function
            maps q, k and v [B,L,H,E] to the output [B,L,H,E], or for decomposition x [B,L,H*E] to (seasonal, trend).
        dtype: "fp32", "bf16" or "fp16".
        mode: "train" times the forward and the backward pass, and "infer" the forward pass alone.
        device: defaults to the GPU, if there is one.

    Raises:
        ParityError: an output or a gradient is wrong. Nothing is timed.
    """
    if len(shape) != len(Shape._fields):
        raise ValueError(f"shape must be (B, L, H, E), got {tuple(shape)}")
    device = machine.get_default_device() if device is None else torch.device(device)
    case = OperatorCase(operator, Shape(*shape), dtype, mode, device)
    benchmark.group = case.id
    return run_with_fixture(benchmark, Benchmark(case.build_workload(implementation), device))
