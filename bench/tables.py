"""Results as Markdown tables. A table omits the rows and columns that were not measured, and is "" if all are."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from bench import store
from bench.cases import COMMON_BATCHES, FIT_STEP_COUNT, OPERATORS, TITLES, Case, list_counted_cases
from bench.device_results import DeviceResults, parse_figure

type Cells = dict[str, str | None]

_BASELINE_TITLES = {
    "stock": "stock",
    "compiled_stock": "compiled stock",
    "reduce_overhead_stock": "`reduce-overhead` stock",
    "sdpa": "SDPA",
    "eager": "eager",
    "pytorch": "`pytorch` backend",
}
_RELATED_VARIANT_TITLES = {"models": "`tsfast.models` ms", "compiled_tsfast": "compiled tsfast ms"}
PUBLISHED_SCORES = {  # MSE and MAE
    "autoformer-ili-24": (3.483, 1.287),
    "informer-etth1-24": (0.577, 0.549),
    "autoformer-etth1-96": (0.449, 0.459),
}


def format_markdown(rows: Iterable[Cells], label_count: int = 1) -> str:
    """The first `label_count` cells of a row are labels, which alone do not make it appear."""
    rows = [row for row in rows if any(list(row.values())[label_count:])]
    headers = [
        name for name in dict.fromkeys(name for row in rows for name in row) if any(row.get(name) for row in rows)
    ]
    cells = [[row.get(name) or "" for name in headers] for row in rows]
    return tabulate(cells, headers, tablefmt="pipe", disable_numparse=True) if rows else ""


def format_number(value: float, template: str | None = None) -> str | None:
    """By default three significant digits, and every digit before the decimal point. None for NaN."""
    if math.isnan(value):
        return None
    if template is not None:
        return template.format(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _format_speedup(value: float) -> str | None:
    return format_number(value, "{:.2f}x" if value < 1.05 else "{:.1f}x")


def _format_change(before: float, after: float, template: str | None = None) -> str | None:
    if math.isnan(before) or math.isnan(after):
        return None
    return f"{format_number(before, template)} → {format_number(after, template)}"


def _format_stock_change(results: DeviceResults, case: Case, column: str, template: str | None = None) -> str | None:
    return _format_change(
        results.get_figure(case, "stock", column), results.get_figure(case, "tsfast", column), template
    )


def _select_headline_steps(results: DeviceResults) -> list[Case]:
    return results.select_cases("step", is_headline_step=True)


def format_gpu_steps(results: DeviceResults, cases: Sequence[Case], title: str, with_launches: bool = False) -> str:
    def create_cells(case: Case) -> Cells:
        def format_time(variant: str) -> str | None:
            return format_number(results.get_figure(case, variant))

        speedup = _format_speedup(results.get_speedup(case))
        return {
            title: case.title + (", bf16" if case.dtype == "bf16" else ""),
            "Stock, ms": format_time("stock"),
            "Stock with `reduce-overhead`": format_time("reduce_overhead_stock"),
            "Patched, replay off": format_time("eager"),
            "Patched": format_time("tsfast"),
            "Speed-up": speedup and f"**{speedup}**",
            "GPU time, ms": _format_stock_change(results, case, "gpu_ms"),
            "Launches": _format_stock_change(results, case, "launch_count", "{:,.0f}") if with_launches else None,
            "Peak memory, MB": _format_stock_change(results, case, "peak_mb"),
        }

    return format_markdown(map(create_cells, cases))


def format_gpu_training(results: DeviceResults, with_launches: bool = False) -> str:
    return format_gpu_steps(results, _select_headline_steps(results), "Training step", with_launches)


def format_gpu_inference(results: DeviceResults) -> str:
    cases = [replace(case, batch=1, mode="infer") for case in _select_headline_steps(results)]
    return format_gpu_steps(results, cases, "Inference", with_launches=True)


def format_other_gpu_steps(results: DeviceResults) -> str:
    cases = results.select_cases("step", mode="train", is_headline_step=False)
    return format_gpu_steps(results, cases, "Other training steps")


def format_gpu_summary(results: DeviceResults) -> str:
    """Inference, `fit` and the first step, with one row for each model."""
    rows = []
    for case in _select_headline_steps(results):
        inference, fit = replace(case, batch=1, mode="infer"), replace(case, group="fit")
        fit_seconds = [results.get_figure(fit, variant) / 1e3 for variant in ("stock", "tsfast")]
        first_step = replace(case, group="first_step")
        stock_seconds, warm_seconds, cold_seconds = (
            results.get_figure(first_step, variant) / 1e3 for variant in ("stock", "warm_cache", "cold_cache")
        )
        inference_change, fit_change = _format_stock_change(results, inference, "ms"), _format_change(*fit_seconds)
        rows.append(
            {
                "Stock → patched": TITLES[case.name],
                "Inference at B=1, ms": inference_change
                and f"{inference_change} (**{_format_speedup(results.get_speedup(inference))}**)",
                f"`fit`, {FIT_STEP_COUNT} steps, s": fit_change
                and f"{fit_change} (**{_format_speedup(results.get_speedup(fit))}**)",
                "First step, s": _format_change(stock_seconds, warm_seconds, "{:.1f}"),
                "With an empty kernel cache": _format_change(stock_seconds, cold_seconds, "{:.1f}"),
            }
        )
    return format_markdown(rows)


def format_cpu_summary(cpus: Sequence[DeviceResults]) -> str:
    """The headline steps, with one column for each processor."""

    def format_cell(results: DeviceResults, case: Case) -> str | None:
        speedup, memory_ratio = results.get_speedup(case), results.get_ratio(case, "peak_mb")
        return None if math.isnan(speedup) else f"**{_format_speedup(speedup)}**, {1 / memory_ratio:.0%} of the memory"

    cases = _select_headline_steps(cpus[0]) if cpus else []
    return format_markdown(
        {"Training step on a CPU": case.title} | {results.device: format_cell(results, case) for results in cpus}
        for case in cases
    )


def format_cpu_training(results: DeviceResults) -> str:
    return format_markdown(
        {
            "Training step": case.title,
            "Stock → patched, ms": _format_stock_change(results, case, "ms"),
            "Speed-up": _format_speedup(results.get_speedup(case)),
            "Over compiled stock": _format_speedup(results.get_speedup(case, "compiled_stock")),
            **{f"At B={b}": _format_speedup(results.get_speedup(replace(case, batch=b))) for b in COMMON_BATCHES},
            "Peak memory, MB": _format_stock_change(results, case, "peak_mb"),
        }
        for case in _select_headline_steps(results)
    )


def format_operators(results: DeviceResults) -> str:
    rows = []
    for name in OPERATORS:
        for case in results.select_cases("operator", name=name, role="headline", mode="train"):
            if case.length in (96, 720, 1440) and (
                case.dtype == "fp32" or (results.is_gpu and "sdpa" in case.variants)
            ):
                rows.append(
                    {
                        "Forward and backward": f"{TITLES[name]}, {case.dtype}, B={case.batch}, L={case.length}",
                        "Stock → tsfast, ms": _format_stock_change(results, case, "ms"),
                        "Speed-up": _format_speedup(results.get_speedup(case)),
                        "Over compiled stock": _format_speedup(results.get_speedup(case, "compiled_stock")),
                        "Over SDPA": _format_speedup(results.get_speedup(case, "sdpa")),
                        "GPU time, ms": _format_stock_change(results, case, "gpu_ms"),
                        "Peak memory, MB": _format_stock_change(results, case, "peak_mb"),
                    }
                )
    return format_markdown(rows)


def _create_labels(case: Case) -> Cells:
    return {"case": case.name, "mode": case.mode, "dtype": case.dtype, "shape": case.shape.replace("-", " ")}


def format_cases(results: DeviceResults, group: str) -> str:
    def create_cells(case: Case) -> Cells:
        return {
            **_create_labels(case),
            "ms": format_number(results.get_figure(case)),
            "spread": format_number(results.get_figure(case, column="spread"), "{:.0%}"),
            "GPU ms": format_number(results.get_figure(case, column="gpu_ms")),
            "stock ms": format_number(results.get_figure(case, "stock")),
            **{
                f"over {title}": format_number(results.get_speedup(case, baseline), "{:.2f}x")
                for baseline, title in _BASELINE_TITLES.items()
            },
            **{title: format_number(results.get_figure(case, name)) for name, title in _RELATED_VARIANT_TITLES.items()},
            "MB": format_number(results.get_figure(case, column="peak_mb")) if group != "forecasting" else None,
            "stock MB": format_number(results.get_figure(case, "stock", "peak_mb")),
        }

    return format_markdown(map(create_cells, results.select_cases(group)), label_count=4)


def format_losses(results: DeviceResults) -> str:
    """The cases in which tsfast is slower than a baseline or needs more memory than stock, worst first."""
    losses = []
    for case in results.cases:
        ratios = {f"time of {title}": results.get_speedup(case, name) for name, title in _BASELINE_TITLES.items()}
        ratios["memory of stock"] = results.get_ratio(case, "peak_mb")
        losses += [(ratio, comparison, case) for comparison, ratio in ratios.items() if ratio < 0.995]
    losses.sort(key=lambda loss: loss[0])
    return format_markdown(
        _create_labels(case) | {"comparison": comparison, "over tsfast's": f"{ratio:.2f}x"}
        for ratio, comparison, case in losses
    )


def format_failures(results: DeviceResults) -> str:
    failed_rows = [row for row in results.rows if row["status"] != "ok"]
    counts = Counter((row["case"].split("-")[1], row["variant"], row["status"]) for row in failed_rows)
    return format_markdown(
        {"case": name, "variant": variant, "status": status.replace("|", "/"), "cases": str(count)}
        for (name, variant, status), count in sorted(counts.items())
    )


def format_ops(results: DeviceResults, case: Case) -> str:
    return format_markdown(
        {
            case.title: f"`{row['op']}`",
            "Calls": row["call_count"],
            "GPU time, µs": format_number(parse_figure(row, "gpu_ms") * 1e3, "{:,.0f}"),
            "MB": format_number(parse_figure(row, "traffic_mb")),
            "Of copy bandwidth": format_number(parse_figure(row, "bandwidth_share"), "{:.0%}"),
        }
        for row in store.read_rows(store.get_ops_path(results.path))
        if row["case"] == case.id
    )


def format_counts(path: Path) -> str:
    rows = {(row["case"], row["variant"]): row for row in store.read_rows(path)}

    def create_cells(case: Case) -> Cells:
        def format_count(column: str, template: str | None = None) -> str | None:
            before, after = (parse_figure(rows.get((case.id, name), {}), column) for name in ("stock", "tsfast"))
            return _format_change(before, after, template)

        return {
            "Stock → patched": case.title,
            "Launches": format_count("launch_count", "{:,.0f}"),
            "GB moved": format_count("gb"),
        }

    return format_markdown(map(create_cells, list_counted_cases()))


def format_accuracy(path: Path) -> str:
    """The mean over seeds for each case, device and precision, beside the published scores."""
    groups: dict[tuple[str, str, str], list[store.Row]] = {}
    for run in store.read_rows(path):
        groups.setdefault((run["case"], run["device"], run["precision"]), []).append(run)

    def format_errors(runs: list[store.Row], prefix: str) -> str:
        means = [statistics.mean(float(run[prefix + metric]) for run in runs) for metric in ("mse", "mae")]
        return " / ".join(f"{mean:.3f}" for mean in means)

    return format_markdown(
        {
            "Case": name,
            "Trained on": f"{device}, {precision}",
            "Seeds": str(len(runs)),
            "MSE / MAE": format_errors(runs, ""),
            "Published": " / ".join(map(str, PUBLISHED_SCORES.get(name, ()))),
            "Repeating the last value": format_errors(runs, "baseline_"),
        }
        for (name, device, precision), runs in sorted(groups.items())
    )
