"""Measure a workload: parity first, then peak memory, wall time and GPU time."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from tsfast.benchmarking import machine, memory, timing
from tsfast.benchmarking.op_profile import iterate_tensors
from tsfast.benchmarking.timing import Call, Timer, WarmCall
from tsfast.benchmarking.trace import record_trace
from tsfast.benchmarking.workload import Workload, require_finite
from tsfast.cuda_graphs import get_replay_report

_MAX_INPUT_COPIES = 512
_PROFILED_CALL_COUNT = 2
# Above this duration, the profiler's overhead in the memory pass is negligible, and that pass estimates the duration.
_MIN_REUSED_SECONDS = 0.2


@dataclass
class Measurement:
    """Figures per call. A field is None where it was not measured."""

    ms: float | None = None  # median wall time
    time_ratio: float | None = None  # wall time over that of the interleaved workload
    spread: float | None = None  # interquartile range of the rounds, over their median
    round_count: int | None = None
    gpu_ms: float | None = None  # summed durations of kernels and copies
    launch_count: int | None = None
    peak_mb: float | None = None  # including CUDA graph pools
    min_traffic_mb: float | None = None
    error: float | None = None  # relative, from the parity check
    replayed_module_count: int | None = None


def rotate_inputs(workload: Workload, device: torch.device) -> Call:
    """A call that cycles through two different inputs. An operator gets enough copies to fill the cache twice."""
    inputs = [workload.generate_inputs(seed) for seed in (1, 2)]
    if workload.min_traffic_bytes:
        input_bytes = sum(x.nbytes for x in inputs[0] if isinstance(x, Tensor))
        copy_count = min(2 * machine.get_cache_bytes(device) // input_bytes + 1, _MAX_INPUT_COPIES)
        inputs += [tuple(x.clone() for x in inputs[index % 2]) for index in range(2, copy_count)]
    cycle = itertools.cycle(inputs)
    return lambda: workload.run(*next(cycle))


class Benchmark:
    """A workload that has passed its parity check and is warmed up. Its methods fill `measurement`.

    Construction compiles, and is insensitive to other load on the machine. The methods need an idle machine.
    """

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        error = workload.check_parity()
        self.call = rotate_inputs(workload, device)
        graph_bytes = memory.warm_up(self.call, device, workload.warmup_call_count)
        results: list[object] = []
        self._warm_seconds = 0.0

        def call_and_time() -> None:
            self._warm_seconds = timing.measure_seconds(lambda: results.append(self.call()), device)

        peak_bytes = graph_bytes + memory.measure_peak_bytes(call_and_time, device)
        require_finite(list(iterate_tensors(results)))
        self.measurement = Measurement(peak_mb=peak_bytes / 1e6, error=error)
        if workload.min_traffic_bytes:
            self.measurement.min_traffic_mb = workload.min_traffic_bytes / 1e6
        if device.type == "cpu":
            machine.prefault_heap(peak_bytes * 4 // 3)
        elif workload.model is not None:
            self.measurement.replayed_module_count = len(get_replay_report(workload.model).replayed)

    def _estimate_duration(self) -> WarmCall:
        if self.measurement.ms is not None:
            return WarmCall(self.call, self.measurement.ms / 1e3)
        if self.device.type == "cpu" and self._warm_seconds > _MIN_REUSED_SECONDS:
            return WarmCall(self.call, self._warm_seconds)
        if self.device.type != "cpu":
            self.call()  # the caching allocator may have been emptied, and an idle GPU lowers its clock
        return WarmCall(self.call, timing.measure_seconds(self.call, self.device))

    def measure_wall_time(
        self,
        interleaved: "Benchmark | None" = None,
        timer: Timer = timing.time_rounds,
        budget_seconds: float = timing.DEFAULT_SECONDS,
    ) -> None:
        result = timing.time_call(
            self._estimate_duration(),
            self.device,
            interleaved=None if interleaved is None else interleaved._estimate_duration(),
            timer=timer,
            budget_seconds=budget_seconds,
        )
        self.measurement.ms, self.measurement.time_ratio = result.seconds * 1e3, result.time_ratio
        self.measurement.spread, self.measurement.round_count = result.spread, result.round_count

    def measure_gpu_time(self) -> None:
        """Measures nothing on a CPU, or where CUPTI is unavailable."""
        if self.device.type != "cuda":
            return
        # Replay stops in a thread that is being profiled, but CUPTI records the kernels of every thread.
        with ThreadPoolExecutor(1) as executor, record_trace(self.device, with_cpu=False) as trace:
            for _ in range(_PROFILED_CALL_COUNT):
                if self.measurement.replayed_module_count:
                    executor.submit(self.call).result()
                else:
                    self.call()
        if gpu_work := trace.get_gpu_work():
            self.measurement.gpu_ms = sum(work.duration_us for work in gpu_work) / _PROFILED_CALL_COUNT / 1e3
            self.measurement.launch_count = round(trace.count_kernels() / _PROFILED_CALL_COUNT)
