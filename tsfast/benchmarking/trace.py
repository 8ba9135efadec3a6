"""Record a `torch.profiler` trace, and query its events in the Chrome trace format."""

import contextlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from tsfast.benchmarking.timing import synchronize_device

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver")
_RANGE_CATEGORIES = ("user_annotation", "cpu_op")


class Interval(NamedTuple):
    """Work that the CPU began or launched at `start_us`."""

    name: str
    start_us: float
    duration_us: float


@dataclass
class Trace:
    events: list[dict[str, Any]] = field(default_factory=list)

    def _select_events(self, categories: tuple[str, ...]) -> list[dict[str, Any]]:
        return [event for event in self.events if event.get("cat") in categories]

    def count_kernels(self) -> int:
        return len(self._select_events(("kernel",)))

    def get_gpu_work(self) -> list[Interval]:
        """Kernels, copies and fills, each with its duration on the GPU and the time of its launch on the CPU."""
        launches = self._select_events(_LAUNCH_CATEGORIES)
        launch_times = {event["args"].get("correlation"): event["ts"] for event in launches}
        return [
            Interval(event["name"], launch_times.get(event["args"].get("correlation"), 0), event["dur"])
            for event in self._select_events(_GPU_CATEGORIES)
        ]

    def get_outermost_ranges(self, prefix: str) -> list[Interval]:
        """The CPU ranges whose names start with `prefix`, in order, without those nested in an earlier one."""
        events = [event for event in self._select_events(_RANGE_CATEGORIES) if event["name"].startswith(prefix)]
        ranges: list[Interval] = []
        for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
            if not ranges or event["ts"] >= ranges[-1].start_us + ranges[-1].duration_us:
                ranges.append(Interval(event["name"], event["ts"], event["dur"]))
        return ranges

    def get_allocation_sizes(self) -> list[int]:
        """The bytes of each allocation in order, negative for a deallocation."""
        events = [event for event in self.events if event.get("name") == "[memory]"]
        return [event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])]


@contextlib.contextmanager
def record_trace(
    device: torch.device, *, with_cpu: bool = True, profile_memory: bool = False, output_path: Path | None = None
) -> Iterator[Trace]:
    """Yields a `Trace`, which gets its events when the block ends. `output_path` receives a copy for Perfetto."""
    activities = [ProfilerActivity.CPU] * with_cpu + [ProfilerActivity.CUDA] * (device.type == "cuda")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # otherwise each start and stop is logged
    trace = Trace()
    synchronize_device(device)
    profiler = torch.profiler.profile(activities=activities, profile_memory=profile_memory)
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # torch 2.11 warns even for a single cycle
            stack.enter_context(profiler)
        yield trace
        synchronize_device(device)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace.events = json.loads(path.read_text("utf-8", errors="replace"), strict=False)["traceEvents"]
        if output_path is not None:
            shutil.copyfile(path, output_path)
