"""Results as one CSV file per device, into which each row is merged as it arrives."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

RESULTS_DIRECTORY = Path(__file__).parent / "results"
COUNTS_FILE = "counts.csv"
FIGURES = (
    *("ms", "time_ratio", "spread", "round_count", "gpu_ms", "launch_count"),
    *("peak_mb", "min_traffic_mb", "error", "replayed_module_count"),
)
COLUMNS = ("case", "variant", "status", *FIGURES, "copy_gb_s", "device", "software", "commit")
COUNT_COLUMNS = ("case", "variant", "status", "launch_count", "gb", "torch")
OP_COLUMNS = ("case", "op", "call_count", "gpu_ms", "traffic_mb", "bandwidth_share")

type Row = dict[str, Any]


def get_results_path(directory: Path, device_type: str, device_name: str) -> Path:
    words = re.findall(r"[a-z0-9]+", device_name.lower())
    return directory / f"{'-'.join([device_type, *words])}.csv"


def get_ops_path(results_path: Path) -> Path:
    return results_path.with_name(f"ops-{results_path.name}")


def read_rows(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def write_rows(path: Path, rows: Sequence[Row], columns: Sequence[str]) -> None:
    """Replaces the file atomically, so that an interrupted run leaves it readable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {name: f"{value:.5g}" if isinstance(value, float) else value for name, value in row.items()}
            )
    temporary_path.replace(path)


def merge_row(path: Path, row: Row, columns: Sequence[str] = COLUMNS) -> None:
    """Replace the row of the same case and variant, unless `row` only says that its host is absent."""
    rows = {(stored["case"], stored["variant"]): stored for stored in read_rows(path)}
    key = row["case"], row["variant"]
    if key not in rows or not row["status"].startswith("absent"):
        rows[key] = row
        write_rows(path, [rows[key] for key in sorted(rows)], columns)


def merge_op_rows(path: Path, rows: Sequence[Row]) -> None:
    """Replace all rows of the cases in `rows`."""
    case_ids = {row["case"] for row in rows}
    write_rows(path, [*(row for row in read_rows(path) if row["case"] not in case_ids), *rows], OP_COLUMNS)
