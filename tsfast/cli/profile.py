"""`tsfast profile [--trace FILE] SCRIPT ARGS...`"""

import argparse
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from tsfast.benchmarking.profiling import DEFAULT_STEPS, DEFAULT_WARMUP_STEPS, check_profile_options
from tsfast.benchmarking.script_profiling import TooFewStepsError, profile_script
from tsfast.cli.run import run_script


def profile_command(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """run a Python script patched, profile a few of its steps, and stop it"""
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--trace", type=Path, metavar="FILE", help="save the profiler's trace, for Perfetto")
    output.add_argument("--nvtx", action="store_true", help="emit NVTX ranges for Nsight, without torch.profiler")
    for flag, default, meaning in [
        ("--warmup", DEFAULT_WARMUP_STEPS, "steps to skip"),
        ("--steps", DEFAULT_STEPS, "steps to time, and then steps to profile"),
    ]:
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run SCRIPT as a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="as for tsfast run")
    args = parser.parse_args(argv)

    if not args.command:
        parser.error("the following arguments are required: SCRIPT")
    if args.nvtx and not torch.cuda.is_available():
        parser.error("--nvtx needs a GPU, and PyTorch finds none")
    try:
        check_profile_options(args.warmup, args.steps, args.trace)
    except ValueError as error:
        parser.error(f"--{error}")
    is_first_rank = os.environ.get("RANK", "0") == "0"
    trace_path = args.trace.resolve() if args.trace and is_first_rank else None  # the script may change directory
    command = ["-m", *args.command] if args.is_module else args.command
    execute_script = functools.partial(run_script, argparse.ArgumentParser(prog=parser.prog), command)
    try:
        report = profile_script(execute_script, args.warmup, args.steps, trace_path, args.nvtx)
    except TooFewStepsError as error:
        raise SystemExit(f"tsfast: error: {error}") from None
    if is_first_rank:
        print(report)
