"""`tsfast run SCRIPT ARGS...` and `tsfast run -m MODULE ARGS...`"""

import argparse
import contextlib
import importlib.util
import os
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from tsfast.cuda_graphs import get_process_summary
from tsfast.hosts.adapter import backend_logs
from tsfast.hosts.auto_patching import AutoPatcher, enable


def _add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run SCRIPT as a module, as `python -m` does")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="passed on to the script")


def _prepare_script(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Callable[[], object]:
    """Set `sys.argv` and `sys.path` as Python would, and return the function that runs the script."""
    script = arguments.script
    directory = Path.cwd() if arguments.is_module else Path(script).resolve().parent
    sys.argv[:] = [script, *arguments.arguments]
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(directory)]
    if not arguments.is_module:
        if not Path(script).is_file():
            parser.error(f"{script} is not a file")
        return partial(runpy.run_path, script, run_name="__main__")
    package = script.partition(".")[0]  # looking up a submodule would import its package before patching starts
    if not package or importlib.util.find_spec(package) is None:
        parser.error(f"no module named {script}")
    return partial(runpy.run_module, script, run_name="__main__", alter_sys=True)


def _describe_replay(backends: set[str]) -> str:
    summary = get_process_summary()
    if summary.replay_count:
        return f"CUDA graphs replayed {summary.replay_count} time(s)"
    if summary.eager_reason:
        return f"no CUDA graphs replayed, because {summary.eager_reason}"
    return "no CUDA graphs replayed" + (", because no layer ran on a CUDA device" if backends else "")


def _format_summary(auto_patcher: AutoPatcher, backends: set[str]) -> str:
    """One line: what was patched, how it ran, and why anything was skipped."""
    family_counts = Counter(dialect.partition("/")[0] for dialect in auto_patcher.patched_counts.elements())
    clauses = ["found nothing to patch"]
    if family_counts:
        families = ", ".join(f"{count} {family}" for family, count in family_counts.items())
        backend = (
            f"backend: {', '.join(sorted(backends))}" if backends else "no patched module ran outside torch.compile"
        )
        clauses = [f"patched {family_counts.total()} module(s): {families}", backend, _describe_replay(backends)]
    clauses += [f"skipped {count} {name} ({reason})" for (name, reason), count in auto_patcher.skipped_counts.items()]
    return f"tsfast: {'; '.join(clauses)}"


@contextlib.contextmanager
def _log_backends() -> Iterator[set[str]]:
    backends: set[str] = set()
    backend_logs.append(backends)
    try:
        yield backends
    finally:
        backend_logs.pop()


def run_script(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """run a Python script or module as it is, with its models patched"""
    _add_script_arguments(parser)
    own_argument_count = 2 if argv[:1] == ["-m"] else 1  # argparse would drop a `--` among the script's arguments
    arguments = parser.parse_args(argv[:own_argument_count])
    arguments.arguments = argv[own_argument_count:]
    execute_script = _prepare_script(parser, arguments)
    with (enabled := enable()), _log_backends() as backends:
        try:
            execute_script()
        finally:
            if os.environ.get("RANK", "0") == "0":
                print(_format_summary(enabled.auto_patcher, backends), file=sys.stderr)
