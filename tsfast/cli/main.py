"""The command table and the entry point. Each command imports its optional dependencies when it is called."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tsfast.cli.bench import benchmark_shapes
from tsfast.cli.console import print_error, print_warnings
from tsfast.cli.inference import evaluate_run, export_run, write_forecast
from tsfast.cli.profile import profile_command
from tsfast.cli.run import run_script
from tsfast.cli.train import train_model


class Command(NamedTuple):
    # Adds its arguments to the parser, parses the argument list and executes. Its docstring is the help text.
    execute: Callable[[argparse.ArgumentParser, Sequence[str]], None]
    # If true, exceptions propagate with their tracebacks, and logging is left to the script.
    runs_user_script: bool = False
    interrupt_message: str = "interrupted"


def _run_demo(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """train NeuralForecast's models with and without tsfast, and compare them"""
    parser.parse_args(argv)
    from tsfast.cli.demo import run_demo

    run_demo()


COMMANDS = {
    "train": Command(train_model, interrupt_message="interrupted; --out keeps the best model of any finished epoch"),
    "evaluate": Command(evaluate_run),
    "forecast": Command(write_forecast),
    "export": Command(export_run),
    "demo": Command(_run_demo),
    "run": Command(run_script, runs_user_script=True),
    "bench": Command(benchmark_shapes),
    "profile": Command(profile_command, runs_user_script=True),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="tsfast", description="Informer and Autoformer on fused kernels.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.execute.__doc__, description=command.execute.__doc__)
    name = parser.parse_args(argv[:1]).command
    command, command_parser = COMMANDS[name], subparsers.choices[name]

    if command.runs_user_script:
        command.execute(command_parser, argv[1:])
        return 0
    try:
        with print_warnings():
            command.execute(command_parser, argv[1:])
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        print(f"tsfast: {command.interrupt_message}", file=sys.stderr)
        return 130
    return 0
