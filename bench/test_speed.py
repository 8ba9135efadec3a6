"""Every variant of every case, in one process. Select among them with `-k` or `-m`."""

import pytest

from bench.workloads import build_workload
from tsfast.benchmarking import timing
from tsfast.benchmarking.fixture import run_with_fixture
from tsfast.benchmarking.measurement import Benchmark
from tsfast.benchmarking.workload import VARIANTS
from tsfast.testing.stock import MissingHostError, make_importable


def test_speed(case, variant, device, benchmark, record_outcome, tsfast_benchmarks, pytestconfig):
    is_tiny = pytestconfig.option.tiny
    if case not in tsfast_benchmarks:
        tsfast_benchmarks.clear()
    benchmark.group, benchmark.name = case.id, variant
    try:
        with make_importable(case.name):
            timed = Benchmark(build_workload(case.shrink_sizes() if is_tiny else case, variant, device), device)
            budget_seconds = 0 if is_tiny else timing.DEFAULT_SECONDS
            measurement = run_with_fixture(benchmark, timed, tsfast_benchmarks.get(case), budget_seconds)
    except Exception as error:
        record_outcome(case, variant, error)
        if isinstance(error, MissingHostError):
            pytest.skip(f"absent: {error}")
        if isinstance(error, RuntimeError) and not VARIANTS[variant].is_tsfast:  # such as stock code's FFT in bf16
            pytest.xfail(str(error))
        raise
    if variant == "tsfast":
        tsfast_benchmarks[case] = timed
    record_outcome(case, variant, measurement)
