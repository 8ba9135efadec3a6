"""`tsfast train`"""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import get_args

from tsfast.cli.console import is_rank_zero
from tsfast.cli.table_arguments import NAME_LIST, READING_FLAGS, add_input_arguments, get_read_options


def _add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    """An omitted flag is None, so that --init can supply it."""
    from tsfast.forecasting.diagnostics import format_flag
    from tsfast.forecasting.settings import Settings

    group = parser.add_argument_group("model and protocol")
    for setting in fields(Settings):
        if setting.name in READING_FLAGS:
            continue
        value_type, *_ = get_args(setting.type) or [setting.type]
        default_text = "" if setting.default is None else f" (default: {setting.default})"
        options = {"help": setting.metadata["help"] + default_text}
        if value_type is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif setting.name == "target":
            options |= {"action": "append", "metavar": "NAME"}
        else:
            options |= {"type": value_type, "choices": setting.metadata["choices"]}
            options |= {"nargs": "+"} if isinstance(setting.default, tuple) else {}
            options |= {"metavar": "N"} if value_type in (int, float) else {}
        group.add_argument(format_flag(setting.name), **options)


def train_model(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """train Informer or Autoformer on a table, and score it"""
    from tsfast.forecasting import Run, Settings, read_series, train
    from tsfast.forecasting.reports import format_training_report

    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the directory for the model and scores")
    parser.add_argument("--overwrite", action="store_true", help="replace a run that RUN already holds")
    parser.add_argument("--init", type=Path, metavar="PATH", help="start from a run, or the authors' checkpoint.pth")
    parser.add_argument("--columns", **NAME_LIST, help="the series to use (default: all; a run in --init has its own)")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    add_input_arguments(parser)
    _add_settings_arguments(parser)
    args = parser.parse_args(argv)
    read_options = get_read_options(parser, args)

    if args.init and args.init.is_dir():
        args.init = Run.load(args.init)
        table = args.init.read_series(args.file, **read_options)
    else:
        columns = args.target if args.features == "S" and args.target else args.columns
        table = read_series(args.file, columns=columns, **read_options)
    values = vars(args) | read_options
    settings = {field.name: values[field.name] for field in fields(Settings) if values[field.name] is not None}
    options = {"init": args.init, "out": args.out, "overwrite": args.overwrite, "device": args.device}
    run = train(table, progress=not args.quiet, **options, **settings)
    if is_rank_zero():
        epoch = run.metrics["best_epoch"]
        print(format_training_report(run))
        print(f"Saved the model {f'of epoch {epoch}' if epoch else 'of --init, unchanged,'} in {args.out}")
