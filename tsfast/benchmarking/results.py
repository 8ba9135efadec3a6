"""The results of `tsfast bench`, as a table and as a plot."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tsfast.benchmarking.measurement import Measurement
from tsfast.benchmarking.operators import OperatorCase
from tsfast.hosts.report import format_table

_MAX_FAILURE_LENGTH = 160


class OperatorResult(NamedTuple):
    case: OperatorCase
    variant: str
    measurement: Measurement | None = None
    failure: str | None = None


def summarize_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:_MAX_FAILURE_LENGTH]


def format_optional(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def format_results(results: Sequence[OperatorResult]) -> str:
    """One row for each length and variant, without the columns that are empty, and then the failures."""
    rows = [("L", "variant", "ms", "tsfast speed-up", "GPU ms", "launches", "peak MB", "error")]
    for case, variant, measurement, _ in results:
        if measurement is not None:
            rows.append(
                (
                    str(case.shape.length),
                    variant,
                    format_optional(measurement.ms, "{:.3f}"),
                    format_optional(measurement.time_ratio, "{:.2f}x"),
                    format_optional(measurement.gpu_ms, "{:.3f}"),
                    format_optional(measurement.launch_count, "{}"),
                    format_optional(measurement.peak_mb, "{:.1f}"),
                    format_optional(measurement.error, "{:.0e}"),
                )
            )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    table = [format_table(list(zip(*columns, strict=True)))] if columns else []
    failures = [f"{r.variant} failed at L={r.case.shape.length}: {r.failure}" for r in results if r.failure]
    return "\n".join([*table, *failures])


def plot_results(results: Sequence[OperatorResult], title: str, path: Path) -> None:
    """Wall time and peak memory against the length, with one line for each variant."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    lengths = sorted({result.case.shape.length for result in results})
    measurements = {(result.variant, result.case.shape.length): result.measurement for result in results}
    labels = {"ms": "wall time, ms", "peak_mb": "peak memory, MB"}
    for axes, (field, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for variant in dict.fromkeys(result.variant for result in results):
            values = [getattr(measurements[variant, length], field, math.nan) for length in lengths]
            axes.plot(lengths, values, marker="o", label=variant)
        axes.set(xlabel="length", ylabel=label, xscale="log", yscale="log")
        axes.set_xticks(lengths, [str(length) for length in lengths])
        axes.set_xticks([], minor=True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, format=path.suffix[1:] or "png")
