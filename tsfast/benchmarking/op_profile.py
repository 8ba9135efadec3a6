"""The time and the memory traffic of each `tsfast::` op in a profiled step."""

import bisect
import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tsfast.benchmarking.trace import Interval, Trace
from tsfast.ops.definition import Op

_RANGE_PREFIX = "tsfast::"


class OpProfile(NamedTuple):
    """Totals per step. `seconds` is GPU time on a GPU."""

    name: str
    call_count: float
    seconds: float
    traffic_bytes: float  # of the op's arguments and results
    bandwidth_share: float | None  # traffic per second, over the device's copy bandwidth


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in `value`, which may be nested in tuples, lists and dictionaries."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_tensors(item)


def count_tensor_bytes(x: Tensor) -> int:
    """A view counts with its own elements, and a broadcast axis once."""
    return x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)


@contextlib.contextmanager
def record_traffic() -> Iterator[Counter[str]]:
    """Yields the bytes of the distinct arguments and results of each hand-written pass, summed by range name."""
    from unittest import mock

    traffic_bytes: Counter[str] = Counter()
    run_pass = Op.run_pass

    def run_and_count(op: Op[..., Any], name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = run_pass(op, name, function, args)
        tensors = {id(x): x for x in iterate_tensors((args, result))}
        traffic_bytes[_RANGE_PREFIX + name] += sum(map(count_tensor_bytes, tensors.values()))
        return result

    with mock.patch.object(Op, "run_pass", run_and_count):
        yield traffic_bytes


def _attribute_gpu_time(ranges: Sequence[Interval], gpu_work: Sequence[Interval]) -> list[float]:
    """For each range, the microseconds of the GPU work that was launched inside it."""
    gpu_work = sorted(gpu_work, key=lambda work: work.start_us)
    launch_times = [work.start_us for work in gpu_work]
    cumulative_us = list(itertools.accumulate((work.duration_us for work in gpu_work), initial=0))
    return [
        cumulative_us[bisect.bisect_right(launch_times, start_us + duration_us)]
        - cumulative_us[bisect.bisect_left(launch_times, start_us)]
        for _, start_us, duration_us in ranges
    ]


def summarize_ops(
    trace: Trace, traffic_bytes: Counter[str], copy_bandwidth: float, step_count: int, is_gpu: bool
) -> list[OpProfile]:
    """The ops of a trace of `step_count` steps, slowest first."""
    ranges = trace.get_outermost_ranges(_RANGE_PREFIX)
    durations_us = _attribute_gpu_time(ranges, trace.get_gpu_work()) if is_gpu else [r.duration_us for r in ranges]
    durations_by_name = defaultdict(list)
    for interval, duration_us in zip(ranges, durations_us, strict=True):
        durations_by_name[interval.name].append(duration_us)
    profiles = []
    for name, durations in durations_by_name.items():
        seconds, step_bytes = sum(durations) / 1e6 / step_count, traffic_bytes[name] / step_count
        bandwidth_share = step_bytes / seconds / copy_bandwidth if seconds and step_bytes else None
        profiles.append(OpProfile(name, len(durations) / step_count, seconds, step_bytes, bandwidth_share))
    return sorted(profiles, key=lambda profile: -profile.seconds)
