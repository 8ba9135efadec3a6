"""The process that runs one job of `bench.gpu_report`."""

import argparse
import contextlib
import traceback
from collections.abc import Iterator
from typing import Any, Literal

import torch

import tsfast
from bench import rows
from bench.cases import Case
from bench.gpu_plan import Job, JobResult, list_jobs
from bench.scheduler import Channel
from bench.workloads import build_workload, one_shot
from tsfast.benchmarking import Measurement, machine, timing
from tsfast.benchmarking.measurement import Benchmark
from tsfast.benchmarking.op_profile import record_traffic, summarize_ops
from tsfast.benchmarking.trace import record_trace
from tsfast.testing.stock import make_importable

_BUDGET_SECONDS = 0.4


class JobRunner:
    def __init__(self, channel: Channel, commit: str, is_tiny: bool) -> None:
        self._channel, self._is_tiny, self._device = channel, is_tiny, machine.get_default_device()
        self._setup = rows.describe_setup(self._device, commit)

    def _send_rows(self, table: Literal["results", "ops"], table_rows: list[dict[str, Any]]) -> None:
        self._channel.send_result(JobResult(table, self._device.type, self._setup["device"], table_rows))

    def _send_outcome(self, case: Case, variant: str, outcome: Measurement | Exception) -> None:
        self._send_rows("results", [rows.create_row(case, variant, outcome) | self._setup])

    @contextlib.contextmanager
    def _report_errors(self, case: Case, variant: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._send_outcome(case, variant, error)

    def _prepare(self, case: Case, variant: str) -> Any:
        case = case.shrink_sizes() if self._is_tiny else case
        try:
            if case.group in ("fit", "first_step"):
                return one_shot.prepare_call(case, variant, self._device)
            return Benchmark(build_workload(case, variant, self._device), self._device)
        finally:
            torch.cuda.empty_cache()  # other workers share the GPU's memory

    def _profile_ops(self, case: Case, benchmark: Benchmark) -> None:
        with record_traffic() as traffic_bytes, record_trace(self._device) as trace:
            benchmark.call()
        bandwidth = machine.measure_copy_bandwidth(self._device)
        op_rows = [
            {"case": case.id, "op": op.name, "call_count": op.call_count, "gpu_ms": op.seconds * 1e3}
            | {"traffic_mb": op.traffic_bytes / 1e6, "bandwidth_share": op.bandwidth_share}
            for op in summarize_ops(trace, traffic_bytes, bandwidth, 1, self._device.type == "cuda")
        ]
        self._send_rows("ops", op_rows)

    def _measure_all(self, prepared: dict[tuple[Case, str], Any]) -> None:
        """All wall times precede the first profile, since an attached CUPTI slows every later launch."""
        self._setup["copy_gb_s"] = machine.measure_copy_bandwidth(self._device) / 1e9
        timed_benchmarks = {}
        for (case, variant), subject in prepared.items():
            with self._report_errors(case, variant):
                if isinstance(subject, Benchmark):
                    subject.measure_wall_time(budget_seconds=0 if self._is_tiny else _BUDGET_SECONDS)
                    timed_benchmarks[case, variant] = subject
                    measurement = subject.measurement
                else:
                    measurement = Measurement(timing.measure_seconds(subject, self._device) * 1e3, round_count=1)
                self._send_outcome(case, variant, measurement)
        for (case, variant), benchmark in timed_benchmarks.items():
            benchmark.measure_gpu_time()
            if benchmark.measurement.gpu_ms is not None:
                self._send_outcome(case, variant, benchmark.measurement)
            if variant == "eager" and case.is_headline_step and not case.name.startswith("hf"):
                self._profile_ops(case, benchmark)

    def run_job(self, job: Job) -> None:
        if self._device.type == "cuda":
            tsfast.use_backend("triton")  # by name, so that a fallback to PyTorch is never timed as the kernels
        prepared = {}
        with make_importable(job.cases[0].name):
            for case in job.cases:
                for variant in case.variants:
                    with self._report_errors(case, variant):
                        prepared[case, variant] = self._prepare(case, variant)
            if prepared:
                with self._channel.acquire_machine():
                    self._measure_all(prepared)


def main() -> None:
    jobs = {job.name: job for job in list_jobs()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("file_descriptor", type=int)
    parser.add_argument("--commit", default="")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    channel = Channel(args.file_descriptor)
    JobRunner(channel, args.commit, args.tiny).run_job(jobs[args.job])
    channel.send_result(None)


if __name__ == "__main__":
    main()
