"""Wall time of a call, on any device."""

import itertools
import operator
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

type Call = Callable[[], object]
# timer(call, round_count, calls_per_round, after_round) returns each round's seconds per call. It does not time
# `after_round`, and does not synchronise.
type Timer = Callable[[Call, int, int, Call], list[float]]

DEFAULT_SECONDS = 0.5
_ROUNDS_PER_BUDGET = 12
_MIN_ROUND_COUNT = 5
# A slower call gets 3 rounds, and no untimed call between them.
_SLOW_CALL_SECONDS = 1.0


class WarmCall(NamedTuple):
    """A call that is in its steady state, and an estimate of its duration."""

    call: Call
    seconds: float


class Timing(NamedTuple):
    seconds: float  # per call, median over the rounds
    spread: float  # interquartile range over the median
    round_count: int
    time_ratio: float | None  # median of this call's time over that of the interleaved call


def synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def measure_seconds(call: Call, device: torch.device, call_count: int = 1) -> float:
    """Seconds per call, for `call_count` calls between two synchronisations."""
    synchronize_device(device)
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronize_device(device)
    return (time.perf_counter() - start) / call_count


def time_rounds(call: Call, round_count: int, calls_per_round: int, after_round: Call) -> list[float]:
    """The default `Timer`."""
    round_seconds = []
    for _ in range(round_count):
        round_seconds.append(measure_seconds(call, torch.device("cpu"), calls_per_round))
        after_round()
    return round_seconds


def time_call(
    timed: WarmCall,
    device: torch.device,
    *,
    interleaved: WarmCall | None = None,
    timer: Timer = time_rounds,
    budget_seconds: float = DEFAULT_SECONDS,
) -> Timing:
    """Time rounds of calls for about `budget_seconds`. Each round ends with a synchronisation.

    A round of `interleaved` follows each round of `timed`, so that drift in the machine's speed cancels in their ratio.
    """

    def count_calls_per_round(warm: WarmCall) -> int:
        return max(1, int(budget_seconds / _ROUNDS_PER_BUDGET / warm.seconds))

    def restore_caches(warm: WarmCall) -> None:
        if warm.seconds <= _SLOW_CALL_SECONDS:
            measure_seconds(warm.call, device)

    calls_per_round = count_calls_per_round(timed)
    seconds_per_round = timed.seconds * calls_per_round
    if interleaved:
        seconds_per_round += interleaved.seconds * count_calls_per_round(interleaved)
    min_round_count = 3 if timed.seconds > _SLOW_CALL_SECONDS else _MIN_ROUND_COUNT
    round_count = max(int(budget_seconds / seconds_per_round), min_round_count)
    call_numbers = itertools.count(1)
    interleaved_seconds = []

    def enqueue_call() -> None:
        timed.call()
        if next(call_numbers) % calls_per_round == 0:
            synchronize_device(device)

    def time_interleaved_round() -> None:
        if interleaved:
            restore_caches(interleaved)
            interleaved_seconds.append(measure_seconds(interleaved.call, device, count_calls_per_round(interleaved)))
            restore_caches(timed)

    synchronize_device(device)
    round_seconds = timer(enqueue_call, round_count, calls_per_round, time_interleaved_round)
    lower_quartile, median, upper_quartile = statistics.quantiles(round_seconds, method="inclusive")
    time_ratio = statistics.median(map(operator.truediv, round_seconds, interleaved_seconds)) if interleaved else None
    return Timing(median, (upper_quartile - lower_quartile) / median, round_count, time_ratio)
