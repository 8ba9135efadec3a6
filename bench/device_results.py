"""Query one device's result file."""

import math
import statistics
from pathlib import Path
from typing import Any

from bench import store
from bench.cases import Case, list_cases, list_one_shot_cases


def parse_figure(row: store.Row, column: str) -> float:
    """NaN for a figure that was not measured."""
    return float(row.get(column) or math.nan)


class DeviceResults:
    def __init__(self, path: Path) -> None:
        self.path, self.is_gpu = path, path.name.startswith("cuda")
        self.cases = list_cases(self.is_gpu) + (list_one_shot_cases() if self.is_gpu else [])
        self.rows = store.read_rows(path)
        self.device = self.rows[0]["device"]
        self.has_replay = any(parse_figure(row, "replayed_module_count") > 0 for row in self.rows)
        self._rows_by_key = {(row["case"], row["variant"]): row for row in self.rows}

    def select_cases(self, group: str, **fields: Any) -> list[Case]:
        fields["group"] = group
        return [case for case in self.cases if all(getattr(case, name) == value for name, value in fields.items())]

    def get_figure(self, case: Case, variant: str = "tsfast", column: str = "ms") -> float:
        return parse_figure(self._rows_by_key.get((case.id, variant), {}), column)

    def get_ratio(self, case: Case, column: str, baseline: str = "stock", variant: str = "tsfast") -> float:
        return self.get_figure(case, baseline, column) / (self.get_figure(case, variant, column) or math.nan)

    def get_speedup(self, case: Case, baseline: str = "stock") -> float:
        """Of tsfast: the median ratio of interleaved rounds where it is stored, else the ratio of the medians."""
        time_ratio = self.get_figure(case, baseline, "time_ratio")
        return self.get_ratio(case, "ms", baseline) if math.isnan(time_ratio) else time_ratio

    def describe_setup(self) -> str:
        """The hardware and software, and then the notes in the Markdown file with the result file's name."""
        rows = [row for row in self.rows if row["status"] == "ok"]
        parts = [self.device, " or ".join(sorted({row["software"] for row in rows}))]
        if commits := sorted({row["commit"] for row in rows} - {""}):
            parts.append(f"commit {', '.join(commits)}")
        if bandwidths := [float(row["copy_gb_s"]) for row in rows if row["copy_gb_s"]]:
            parts.append(f"copy bandwidth {statistics.median(bandwidths):,.0f} GB/s")
        notes_path = self.path.with_suffix(".md")
        notes = notes_path.read_text("utf-8").split() if notes_path.exists() else []
        return " ".join(["; ".join(filter(None, parts)) + ".", *notes])


def load_results(directory: Path) -> list[DeviceResults]:
    """GPUs first, and among them those with results for CUDA graph replay."""
    paths = [path for device_type in ("cuda", "cpu") for path in sorted(directory.glob(f"{device_type}-*.csv"))]
    return sorted(map(DeviceResults, paths), key=lambda results: not results.has_replay)
