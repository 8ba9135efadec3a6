"""Timing, input rotation, peak memory and the description of the machine."""

import contextlib
import platform
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from tsfast.benchmarking import machine, measurement, memory, timing
from tsfast.benchmarking.measurement import Benchmark, rotate_inputs
from tsfast.benchmarking.trace import Trace
from tsfast.benchmarking.workload import Workload

CPU = torch.device("cpu")


def test_a_machine_that_slows_down_does_not_change_a_ratio(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def create_call(seconds):
        def advance_clock():
            clock.now += seconds * (1 if clock.now < 0.2 else 2)

        return timing.WarmCall(advance_clock, seconds)

    result = timing.time_call(create_call(0.03), CPU, interleaved=create_call(0.01))
    assert (result.seconds, result.time_ratio) == pytest.approx((0.06, 3))


def test_rotated_inputs_fill_the_cache_twice(monkeypatch):
    monkeypatch.setattr(machine, "get_cache_bytes", lambda device: 2000)
    workload = Workload(torch.Tensor.data_ptr, lambda seed: (torch.zeros(100),), None, min_traffic_bytes=400)
    call = rotate_inputs(workload, CPU)
    assert len({call() for _ in range(50)}) * 400 > 2 * 2000


def test_peak_memory_is_the_largest_sum_of_live_tensors():
    def allocate_tensors():
        first = torch.empty(1000, dtype=torch.uint8)
        torch.empty(3000, dtype=torch.uint8)
        return first, torch.empty(2000, dtype=torch.uint8)

    assert memory.measure_peak_bytes(allocate_tensors, CPU) == 4000


def test_the_warm_up_counts_what_graphs_retain_but_not_what_the_first_call_allocates(monkeypatch):
    """Against a mock of the CUDA allocator's statistics."""
    default_segment = {"segment_pool_id": (0, 0), "total_size": 9000, "allocated_size": 100}
    earlier_graph_segment = {"segment_pool_id": (0, 1), "total_size": 700, "allocated_size": 0}
    segments, calls = [default_segment, earlier_graph_segment], []
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: sum(s["allocated_size"] for s in segments))

    def call():
        calls.append(None)
        if len(calls) == 1:
            default_segment["allocated_size"] += 2000  # an optimizer's state
        elif len(calls) == 3:
            default_segment["allocated_size"] += 30  # static inputs
            segments.append({"segment_pool_id": (0, 2), "total_size": 500, "allocated_size": 40})

    assert memory.warm_up(call, torch.device("cuda")) == 530


@pytest.mark.parametrize("replayed_module_count", [0, 1])
def test_gpu_time_is_per_call_and_a_replayed_call_runs_in_an_unprofiled_thread(replayed_module_count, monkeypatch):
    """Against a mock of the CUDA trace."""
    trace, threads = Trace(), []

    def run():
        threads.append(threading.current_thread())
        trace.events += [{"cat": name, "name": "", "dur": 250, "args": {}} for name in ("kernel", "gpu_memcpy")]

    benchmark = Benchmark(Workload(run, lambda seed: (), lambda: None), CPU)
    benchmark.device, benchmark.measurement.replayed_module_count = torch.device("cuda"), replayed_module_count
    trace.events.clear()
    monkeypatch.setattr(measurement, "record_trace", lambda *_, **__: contextlib.nullcontext(trace))
    benchmark.measure_gpu_time()
    assert (benchmark.measurement.gpu_ms, benchmark.measurement.launch_count) == (0.5, 1)
    assert (threads[-1] is threading.current_thread()) == (replayed_module_count == 0)


def test_the_name_of_a_cpu_includes_its_instruction_set(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert machine.get_device_name(CPU).endswith(" (AVX-512)")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_retained_heap_takes_no_new_page_faults():
    code = """
import resource, torch
from tsfast.benchmarking import machine
assert machine.retain_heap()
for _ in range(20):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(1 << 24)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    fault_count = int(subprocess.check_output([sys.executable, "-c", code]))
    assert fault_count < 16  # a new mapping of 64 MB would take 16,384, or 32 with huge pages
