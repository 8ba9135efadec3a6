"""Measure the README's GPU figures. Each result is printed and saved as it arrives, the headline first.

    python -m bench.gpu_report --timeout 600      # every job
    python -m bench.gpu_report headline 'fit-*'   # stages and jobs; --list names them
    python -m bench.gpu_report --tiny --results /tmp/trial    # tiny sizes on any device, to test the benchmarks

It runs from the source tree, without installation or network access.
"""

import argparse
import fnmatch
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from bench import store
from bench.gpu_plan import STAGES, Job, JobResult, list_jobs
from bench.scheduler import ROOT, Task, run_tasks

_GPU_BYTES_PER_WORKER = 4 << 30
_FIGURE_TEMPLATES = {
    "ms": "{:.3f} ms",
    "gpu_ms": "GPU {:.3f} ms",
    "launch_count": "{} launches",
    "peak_mb": "{:.0f} MB",
    "error": "error {:.0e}",
    "replayed_module_count": "{} replayed",
}


class _Recorder:
    """Saves and prints what the workers send."""

    def __init__(self, results_directory: Path) -> None:
        self._results_directory, self._start_time = results_directory, time.monotonic()
        self.has_tsfast_failure = False

    def print_line(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start_time:4.0f} s] {text}", flush=True)

    def record_result(self, result: JobResult) -> None:
        table, device_type, device_name, rows = result
        path = store.get_results_path(self._results_directory, device_type, device_name)
        if table == "ops":
            store.merge_op_rows(store.get_ops_path(path), rows)
            return
        for row in rows:
            store.merge_row(path, row)
            figures = [text.format(row[name]) for name, text in _FIGURE_TEMPLATES.items() if row.get(name) is not None]
            self.print_line(f"{row['case']} {row['variant']}: {', '.join(figures) or row['status']}")
            is_baseline = row["variant"].endswith(("stock", "sdpa"))
            self.has_tsfast_failure |= row["status"].startswith("failed") and not is_baseline


def _matches(job: Job, pattern: str) -> bool:
    return job.stage == pattern or fnmatch.fnmatchcase(job.name, pattern)


def _parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="JOB", help="stages, jobs or glob patterns")
    parser.add_argument("--list", action="store_true", help="list the selected jobs, and exit")
    parser.add_argument("--timeout", type=float, default=math.inf, metavar="SECONDS", help="stop after this time")
    parser.add_argument("--workers", type=int, help="parallel processes (default: from the cores and the GPU's memory)")
    parser.add_argument("--results", type=Path, help="the directory of result files (default: bench/results)")
    parser.add_argument("--logs", type=Path, default=ROOT / "gpu-report", help="the directory for each job's log")
    parser.add_argument("--commit", help="the commit to record (default: HEAD)")
    parser.add_argument("--tiny", action="store_true", help="run at tiny sizes, on any device")
    args = parser.parse_args(argv)
    if unknown := [pattern for pattern in args.patterns if not any(_matches(job, pattern) for job in list_jobs())]:
        parser.error(f"no job matches {', '.join(unknown)}; see --list")
    if args.tiny and args.results is None:
        parser.error("--tiny needs --results DIRECTORY, so that its times are not stored with real ones")
    if args.workers is not None and args.workers < 1:
        parser.error(f"--workers must be at least 1, got {args.workers}")
    return parser, args


def main(argv: Sequence[str] | None = None) -> int:
    parser, args = _parse_arguments(argv)
    jobs = [job for job in list_jobs() if any(_matches(job, pattern) for pattern in args.patterns)]
    if args.list:
        print(*(f"{job.stage:<11}{job.name}" for job in jobs), sep="\n")
        return 0
    deadline = time.monotonic() + args.timeout
    recorder = _Recorder(args.results or store.RESULTS_DIRECTORY)

    import torch  # its import time counts towards the timeout

    from bench.rows import get_commit

    worker_count = len(os.sched_getaffinity(0))
    if torch.cuda.is_available():
        worker_count = min(
            worker_count, max(1, torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_PER_WORKER)
        )
    elif not args.tiny:
        parser.error("PyTorch finds no GPU; --tiny runs the jobs without one")
    options = [f"--commit={args.commit or get_commit()}", *["--tiny"] * args.tiny]
    args.logs.mkdir(parents=True, exist_ok=True)

    outcomes: dict[str, bool | None] = {}
    for stage in STAGES:
        tasks = [Task(job.name, ["-m", "bench.gpu_worker", *options, job.name]) for job in jobs if job.stage == stage]
        outcomes |= run_tasks(tasks, args.workers or worker_count, deadline, args.logs, recorder.record_result)
    if unfinished := [name for name, outcome in outcomes.items() if outcome is None]:
        recorder.print_line(f"not finished within --timeout: {' '.join(unfinished)}")
    if crashed := [name for name, outcome in outcomes.items() if outcome is False]:
        recorder.print_line(f"crashed, with logs in {args.logs}: {' '.join(crashed)}")
    return int(bool(crashed) or recorder.has_tsfast_failure)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the workers are killed too
    sys.exit(main())
