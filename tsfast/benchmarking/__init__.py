"""Timing, workloads and profiles, shared by `tsfast bench`, `tsfast profile`, `tsfast.compare` and bench/."""

from tsfast.benchmarking.compare import Comparison
from tsfast.benchmarking.fixture import benchmark_operator
from tsfast.benchmarking.measurement import Measurement
from tsfast.benchmarking.profile_report import ProfileReport
from tsfast.benchmarking.workload import ParityError

__all__ = ["Comparison", "Measurement", "ParityError", "ProfileReport", "benchmark_operator"]
