"""Profile the steps of a patched model."""

import contextlib
import copy
import itertools
import os
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import torch
from torch import nn

from tsfast.benchmarking import machine
from tsfast.benchmarking.memory import GPU_WARMUP_CALL_COUNT
from tsfast.benchmarking.op_profile import record_traffic, summarize_ops
from tsfast.benchmarking.profile_report import ProfileReport
from tsfast.benchmarking.timing import synchronize_device
from tsfast.benchmarking.trace import record_trace
from tsfast.cuda_graphs import get_replay_report
from tsfast.hosts import PatchWarning, patch
from tsfast.hosts.patching import require_module
from tsfast.ops.backend import backend_for

DEFAULT_WARMUP_STEPS = GPU_WARMUP_CALL_COUNT
DEFAULT_STEPS = 5


class StepProfiler:
    """Measures a model that is warmed up: wall time without a profiler, which would stop replay, and then the ops.

    The caller runs one step for each item of `iterate_steps()`, and then reads `report`.
    """

    report: ProfileReport

    def __init__(self, model: nn.Module, step_count: int, trace_path: Path | None = None, nvtx: bool = False) -> None:
        self._model, self._step_count, self._trace_path, self._nvtx = model, step_count, trace_path, nvtx
        self._sample = next(itertools.chain(model.parameters(), model.buffers()), None)
        self._device = machine.get_default_device() if self._sample is None else self._sample.device

    def iterate_steps(self) -> Generator[None]:
        synchronize_device(self._device)
        start = time.perf_counter()
        yield from itertools.repeat(None, self._step_count)
        synchronize_device(self._device)
        self.report = self._create_report((time.perf_counter() - start) / self._step_count)
        yield from self._emit_nvtx_ranges() if self._nvtx else self._profile_ops()
        with warnings.catch_warnings(action="ignore", category=PatchWarning):
            self.report.skipped = patch(self._model).skipped  # on a patched model this only collects the reasons

    def _create_report(self, wall_seconds: float) -> ProfileReport:
        replay_report = get_replay_report(self._model)
        return ProfileReport(
            model_name=type(self._model).__name__,
            device_name=machine.get_device_name(self._device),
            backend=backend_for(torch.empty(1, device=self._device) if self._sample is None else self._sample),
            wall_seconds=wall_seconds,
            replayed=dict(replay_report.replayed),
            not_replayed=dict(replay_report.eager) if self._device.type == "cuda" else {},
        )

    def _emit_nvtx_ranges(self) -> Iterator[None]:
        with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
            yield from itertools.repeat(None, self._step_count)
        self.report.notes.append(f"{self._step_count} steps ran with NVTX ranges, after cudaProfilerStart.")

    def _profile_ops(self) -> Iterator[None]:
        report, step_count, is_gpu = self.report, self._step_count, self._device.type == "cuda"
        with record_traffic() as traffic_bytes, record_trace(self._device, output_path=self._trace_path) as trace:
            yield from itertools.repeat(None, step_count)
        report.trace_path = self._trace_path
        if is_gpu:
            if not (gpu_work := trace.get_gpu_work()):
                report.notes.append("The profiler recorded no kernel: CUPTI is unavailable, or another tool uses it.")
                return
            report.gpu_seconds = sum(work.duration_us for work in gpu_work) / 1e6 / step_count
            report.launch_count = round(trace.count_kernels() / step_count)
        report.copy_bandwidth = machine.measure_copy_bandwidth(self._device)
        report.ops = summarize_ops(trace, traffic_bytes, report.copy_bandwidth, step_count, is_gpu)


def check_profile_options(warmup: int, steps: int, trace: Path | None) -> None:
    for name, count in {"warmup": warmup, "steps": steps}.items():
        if count < 1:
            raise ValueError(f"{name} must be at least 1, got {count}")
    if trace is not None and (trace.is_dir() or not trace.parent.is_dir()):
        raise ValueError(f"trace must be a file in an existing directory, got {trace}")


def profile(
    model: nn.Module,
    step: Callable[[nn.Module], object],
    *,
    warmup: int = DEFAULT_WARMUP_STEPS,
    steps: int = DEFAULT_STEPS,
    trace: str | os.PathLike[str] | None = None,
    trust_probe: bool = False,
) -> ProfileReport:
    """Run `step` on a patched copy of `model`, and report where its time goes. `model` is not modified.

    `step` runs `warmup` times, then `steps` times for the wall time, and then `steps` times under `torch.profiler`.
    `trace` is a file for the profiler's trace, which opens in Perfetto.
    """
    require_module(model)
    trace_path = None if trace is None else Path(trace)
    check_profile_options(warmup, steps, trace_path)
    patched = copy.deepcopy(model)
    with warnings.catch_warnings(action="ignore", category=PatchWarning):  # the report lists what was skipped
        patch(patched, trust_probe=trust_probe)
    profiler = StepProfiler(patched, steps, trace_path)
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count())),
        contextlib.closing(profiler.iterate_steps()) as measured_steps,
    ):
        for _ in itertools.chain(range(warmup), measured_steps):
            step(patched)
    return profiler.report
