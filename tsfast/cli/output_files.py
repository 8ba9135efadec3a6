"""The output files of the forecasting commands."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tsfast.cli.table_arguments import NAME_LIST


def add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot", nargs="?", const="", metavar="IMAGE", help="also save a plot (default: in a new .png)"
    )
    parser.add_argument("--plot-columns", **NAME_LIST, help="the series to draw (default: the last 8)")


def get_image_path(args: argparse.Namespace, stem: str) -> Path | None:
    """Only a file that the user has named may be replaced."""
    from tsfast.forecasting.io.atomic_files import find_unused_path

    if args.plot is None and not args.plot_columns:
        return None
    return Path(args.plot) if args.plot else find_unused_path((args.out or Path(stem)).with_suffix(".png"))


def check_output_paths(outputs: Sequence[Path | None], run_directory: Path, *inputs: Path) -> None:
    """Reject an output that is an input, a duplicate or not writable, before any is written."""
    from tsfast.forecasting import InputError
    from tsfast.forecasting.io.atomic_files import check_writable

    paths = [path for path in outputs if path]
    for path in paths:
        if path.exists() and any(
            map(path.samefile, [*inputs, *run_directory.glob("*.json"), *run_directory.glob("weights-*")])
        ):
            raise InputError(f"{path} is an input of this command; write to another file")
        if [other.resolve() for other in paths].count(path.resolve()) > 1:
            raise InputError(f"two outputs name the same file, {path}")
        check_writable(path)


def save_image(figure: Any, path: Path) -> None:
    from tsfast.forecasting.io.atomic_files import write_atomically

    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:] or "png")
    write_atomically(path, buffer.getvalue())
    print(f"tsfast: saved {path}", file=sys.stderr)
