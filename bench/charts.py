"""One GPU's training steps as bar charts of wall time and GPU time."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.cases import TITLES, Case
from bench.device_results import DeviceResults

_VARIANT_STYLES = {  # label and colour
    "stock": ("stock", "#b0b5ba"),
    "reduce_overhead_stock": ("stock, reduce-overhead", "#5f6368"),
    "eager": ("patched, replay off", "#9ecae1"),
    "tsfast": ("patched", "#1565c0"),
}
_PANEL_TITLES = {"ms": "Wall time, ms", "gpu_ms": "GPU time, ms"}
_GROUP_HEIGHT = 0.84


def _draw_panel(axes: Axes, results: DeviceResults, cases: Sequence[Case], column: str) -> None:
    variants = [name for name in _VARIANT_STYLES if any(results.get_figure(case, name) > 0 for case in cases)]
    bar_height = _GROUP_HEIGHT / len(variants)
    for variant_index, variant in enumerate(variants):
        offset = (variant_index - (len(variants) - 1) / 2) * bar_height
        times = [results.get_figure(case, variant, column) for case in cases]
        label, color = _VARIANT_STYLES[variant]
        bars = axes.barh([index + offset for index in range(len(cases))], times, bar_height, label=label, color=color)
        labels = ["" if math.isnan(time) else f"{time:.1f}" for time in times]
        for index, case in enumerate(cases):
            if variant == "tsfast" and (speedup := results.get_ratio(case, column)) > 0:
                labels[index] += f"  ({speedup:.2f}x)" if speedup < 1.05 else f"  ({speedup:.1f}x)"
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_title(_PANEL_TITLES[column], fontsize="medium", loc="left")
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.margins(x=0.15, y=0.01)


def draw_chart(results: DeviceResults, path: Path) -> bool:
    """Returns False, and draws nothing, if no training step was measured."""
    cases = [case for case in results.select_cases("step", is_headline_step=True) if results.get_speedup(case) > 0]
    if not cases:
        return False
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tsfast"}):  # small and reproducible
        figure = Figure(figsize=(10, 4.6), layout="constrained")
        figure.suptitle(f"One fp32 training step on {results.device}")
        panels = figure.subplots(1, len(_PANEL_TITLES), sharex=True, sharey=True)
        for axes, column in zip(panels, _PANEL_TITLES, strict=True):
            _draw_panel(axes, results, cases, column)
        panels[0].set_yticks(range(len(cases)), [TITLES[case.name] for case in cases])
        panels[0].invert_yaxis()
        figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=4)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})
    return True
