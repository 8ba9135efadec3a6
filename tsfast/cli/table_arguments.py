"""The arguments that name the input table and say how to read it."""

import argparse
from pathlib import Path
from typing import Any

# The keys are those of `tsfast.forecasting.io.file_format.ReadOptions`.
READING_FLAGS: dict[str, dict[str, Any]] = {
    "time_column": {"metavar": "NAME", "help": "the column of dates or numeric times"},
    "id_column": {"action": "append", "metavar": "NAME", "help": "a column that names each row's series, or none"},
    "missing": {
        "action": "extend",
        "nargs": "+",
        "metavar": "VALUE",
        "help": "numbers that stand for a missing value, or none if every number is data",
    },
    "dayfirst": {"action": argparse.BooleanOptionalAction, "help": "whether 01/02/2024 is in February"},
    "date_format": {"metavar": "FORMAT", "help": "a strptime format, such as %%d.%%m.%%Y"},
    "time_zone": {"metavar": "NAME", "help": "the zone of the opening hours, such as America/New_York"},
    "decimal": {"metavar": "MARK", "help": "the decimal mark: . or ,"},
    "separator": {"metavar": "CHARACTER", "help": r"the character between fields (\t for a tab)"},
    "encoding": {"help": "needed for anything but UTF-8, UTF-16 and cp1252"},
    "duplicates": {"metavar": "{first,last,mean}", "help": "merge rows that share a timestamp"},
}
NAME_LIST: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "NAME"}


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a table with a time column and a column per series")
    parser.add_argument("--device", help="such as cpu, cuda:1 or mps (default: a GPU if there is one)")
    group = parser.add_argument_group("reading FILE (default: as the run's training file was read, or else detected)")
    for name, options in READING_FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), **options)


def get_read_options(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Any:
    """The reading flags as keywords of `read_series`, in which "none" is the empty list."""
    options = {name: getattr(args, name) for name in READING_FLAGS}
    for name in ("id_column", "missing"):
        if options[name] == ["none"]:
            options[name] = []
    try:
        options["missing"] = options["missing"] and [float(code) for code in options["missing"]]
    except ValueError:
        parser.error(f"--missing takes numbers, or none, and not {' '.join(args.missing)}")
    return options
