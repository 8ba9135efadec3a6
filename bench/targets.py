"""The project's speed and memory targets, evaluated on one device's results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

from bench.cases import TITLES, Case
from bench.device_results import DeviceResults
from bench.tables import Cells, format_markdown


class _Goals(NamedTuple):
    cpu_speedup: float
    gpu_speedup: float
    memory_ratio: float = 1
    gpu_ms: float | None = None  # of an fp32 step on an H200


_GOALS = {
    "prob_attention": _Goals(4, 10, 7),
    "auto_correlation": _Goals(10, 10, 9),
    "decomposition": _Goals(2, 4, 1.5),
    "nf_autoformer": _Goals(6, 8, 4, 3.6),
    "nf_informer": _Goals(2.2, 5, 2, 4.0),
    "authors_autoformer": _Goals(2.5, 5, 3, 2.5),
    "authors_informer": _Goals(2, 3, 2, 2.9),
    "hf_autoformer": _Goals(1.5, 3),
    "hf_informer": _Goals(1.5, 3),
}


class Target(NamedTuple):
    """`values` has one entry for each case, NaN where it was not measured. The reduction `max` sets an upper limit."""

    title: str
    values: Sequence[float]
    goal: float
    reduce: Callable[[Sequence[float]], float] = min
    template: str = "{:.2f}x"


def _generate_operator_targets(results: DeviceResults, name: str) -> Iterator[Target]:
    goals, title = _GOALS[name], TITLES[name]
    cases = results.select_cases("operator", name=name, role="headline", mode="train", dtype="fp32")
    speedup_goal = goals.gpu_speedup if results.is_gpu else goals.cpu_speedup
    yield Target(f"{title}: mean speed-up", [results.get_speedup(c) for c in cases], speedup_goal, geometric_mean)
    memory_ratios = [results.get_ratio(case, "peak_mb") for case in cases]
    yield Target(f"{title}: mean memory saving", memory_ratios, goals.memory_ratio, geometric_mean)
    short_case, long_case = results.select_cases("operator", name=name, role="scaling")
    for label, column, goal in [("time", "ms", 2), ("memory", "peak_mb", 1.5)]:
        growth = results.get_figure(long_case, column=column) / results.get_figure(short_case, column=column)
        yield Target(f"{title}: {label} at L=20,011 over L=2,003", [growth], goal, max)


def _generate_step_targets(results: DeviceResults, case: Case) -> Iterator[Target]:
    goals, title = _GOALS[case.name], TITLES[case.name]
    speedup_goal = goals.gpu_speedup if results.is_gpu else goals.cpu_speedup
    yield Target(f"{title}: speed-up", [results.get_speedup(case)], speedup_goal)
    yield Target(f"{title}: memory saving", [results.get_ratio(case, "peak_mb")], goals.memory_ratio)
    if not results.is_gpu:
        yield Target(f"{title}: over compiled stock", [results.get_speedup(case, "compiled_stock")], 2)
        return
    yield Target(f"{title}: inference at B=1", [results.get_speedup(replace(case, batch=1, mode="infer"))], 10)
    if goals.gpu_ms is not None:
        gpu_ms = results.get_figure(case, column="gpu_ms")
        yield Target(f"{title}: GPU time", [gpu_ms], goals.gpu_ms, max, "{:.2f} ms")
        yield Target(f"{title}: wall time over GPU time", [results.get_figure(case) / gpu_ms], 1.15, max)
        yield Target(f"{title}: over `reduce-overhead`", [results.get_speedup(case, "reduce_overhead_stock")], 2)


def generate_targets(results: DeviceResults) -> Iterator[Target]:
    for case in results.select_cases("step", is_headline_step=True):
        yield from _generate_step_targets(results, case)
    steps = results.select_cases("step", dtype="fp32")
    yield Target("Any patched model: speed-up", [results.get_speedup(case) for case in steps], 1)
    yield Target("Any patched model: memory saving", [results.get_ratio(case, "peak_mb") for case in steps], 1)
    for variant, goal in {"cold_cache": 5, "warm_cache": 2}.items():
        seconds = [results.get_figure(case, variant) / 1e3 for case in results.select_cases("first_step")]
        yield Target(f"First step, {variant.replace('_', ' ')}", seconds, goal, max, "{:.1f} s")
    for name in dict.fromkeys(case.name for case in results.select_cases("operator")):
        yield from _generate_operator_targets(results, name)


def _evaluate_target(target: Target) -> Cells:
    measured = [value for value in target.values if not math.isnan(value)]
    if not measured:
        return {}
    value, is_upper_limit = target.reduce(measured), target.reduce is max
    is_met = value <= target.goal if is_upper_limit else value >= target.goal
    coverage = "" if len(measured) == len(target.values) else f" in {len(measured)} of {len(target.values)} cases"
    return {
        "Target": target.title,
        "Goal": ("≤ " if is_upper_limit else "≥ ") + target.template.format(target.goal),
        "Measured": target.template.format(value),
        "Status": ("met" if is_met else "missed") + coverage,
    }


def format_targets(results: DeviceResults) -> str:
    """The targets with at least one measured case."""
    return format_markdown(map(_evaluate_target, generate_targets(results)))
