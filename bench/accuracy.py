"""Train with the authors' settings on their data, and record the scores.

    python -m bench.accuracy DATA                                   # the three cases with a reference score
    python -m bench.accuracy DATA --cases autoformer-ili-24 --seeds 1
    python -m bench.accuracy DATA --cases '*' --precision bf16      # every horizon, up to 720

DATA is a directory with ETTh1.csv and national_illness.csv. Each finished run is merged into the results at once.
"""

import argparse
import fnmatch
import json
import shlex
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from filelock import FileLock

from tsfast import cli
from tsfast.benchmarking.machine import get_device_name
from tsfast.forecasting.devices import select_device
from tsfast.forecasting.io.atomic_files import write_atomically
from tsfast.forecasting.run_directory import METRICS_FILE

RESULTS_PATH = Path(__file__).parent / "results" / "accuracy.csv"
KEY = ["case", "seed", "precision", "device"]


class Case(NamedTuple):
    file: str
    flags: str
    seeds: tuple[int, ...] = (0,)


def _format_flags(model: str, seq_len: int, label_len: int, pred_len: int, extra: str) -> str:
    return f"--model {model} --seq-len {seq_len} --label-len {label_len} --pred-len {pred_len} {extra}"


# From the scripts of thuml/Autoformer and zhouhaoyi/Informer2020. The ILI script gives weekly data hourly features.
CASES = {
    **{
        f"autoformer-ili-{horizon}": Case(
            "national_illness.csv", _format_flags("autoformer", 36, 18, horizon, "--freq h"), seeds=(0, 1, 2)
        )
        for horizon in (24, 36, 48, 60)
    },
    "informer-etth1-24": Case("ETTh1.csv", _format_flags("informer", 48, 48, 24, "--split ett --factor 3")),
    **{
        f"informer-etth1-{lengths[2]}": Case("ETTh1.csv", _format_flags("informer", *lengths, "--split ett"))
        for lengths in [(96, 48, 48), (168, 168, 168), (168, 168, 336), (336, 336, 720)]
    },
    **{
        f"autoformer-etth1-{horizon}": Case("ETTh1.csv", _format_flags("autoformer", 96, 48, horizon, "--split ett"))
        for horizon in (96, 192, 336, 720)
    },
}
DEFAULT_CASES = ["autoformer-ili-24", "informer-etth1-24", "autoformer-etth1-96"]


def run_case(name: str, seed: int, data: Path, precision: str, device: torch.device) -> dict[str, Any]:
    case = CASES[name]
    flags = [*case.flags.split(), "--seed", str(seed), "--precision", precision]
    with tempfile.TemporaryDirectory() as directory:
        if status := cli.main(["train", str(data / case.file), *flags, "--device", str(device), "--out", directory]):
            sys.exit(status)
        metrics = json.loads((Path(directory) / METRICS_FILE).read_text())
    return {
        "case": name,
        "seed": seed,
        **{key: round(metrics[key], 4) for key in ("mse", "mae", "baseline_mse", "baseline_mae")},
        **{key: round(metrics[key]) for key in ("windows", "epochs", "best_epoch", "seconds")},
        "precision": precision,
        "device": get_device_name(device),
        "threads": torch.get_num_threads(),
        "versions": ", ".join(f"{package} {version(package)}" for package in ("tsfast-kernels", "torch", "pandas")),
        "command": shlex.join(["tsfast", "train", case.file, *flags, "--out", "RUN"]),
    }


def merge_run(row: dict[str, Any], results: Path) -> None:
    """Add `row`, replacing any earlier run of the same case, seed, precision and device."""
    results.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(Path(tempfile.gettempdir()) / "tsfast-accuracy.lock"):  # cases may run side by side
        earlier = [pd.read_csv(results)] if results.exists() else []
        table = pd.concat([*earlier, pd.DataFrame([row])]).drop_duplicates(KEY, keep="last").sort_values(KEY)
        write_atomically(results, table.to_csv(index=False, lineterminator="\n").encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--cases", nargs="+", default=DEFAULT_CASES, help=f"names or patterns: {', '.join(CASES)}")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 0, 1 and 2 for ILI; 0 for ETTh1")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--results", type=Path, default=RESULTS_PATH)
    args = parser.parse_args()

    if unknown := [pattern for pattern in args.cases if not fnmatch.filter(CASES, pattern)]:
        parser.error(f"no case matches {', '.join(unknown)}; see --help")
    names = dict.fromkeys(name for pattern in args.cases for name in fnmatch.filter(CASES, pattern))
    if missing := {CASES[name].file for name in names if not (args.data / CASES[name].file).is_file()}:
        parser.error(f"{args.data} lacks {', '.join(sorted(missing))}")
    for name in names:
        for seed in args.seeds or CASES[name].seeds:
            print(f"{name}, seed {seed}", flush=True)
            merge_run(run_case(name, seed, args.data, args.precision, select_device(args.device)), args.results)


if __name__ == "__main__":
    main()
