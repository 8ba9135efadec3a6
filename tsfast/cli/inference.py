"""`tsfast forecast`, `tsfast evaluate` and `tsfast export`: the commands that load a trained run."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tsfast.cli.output_files import add_plot_arguments, check_output_paths, get_image_path, save_image
from tsfast.cli.table_arguments import add_input_arguments, get_read_options


def _add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a directory written by tsfast train")


def _load_run_and_table(args: argparse.Namespace, read_options: Any) -> tuple[Any, Any]:
    """The run, and its columns of the file."""
    from tsfast.forecasting import Run
    from tsfast.forecasting.devices import select_device

    run = Run.load(args.run, select_device(args.device))
    return run, run.read_series(args.file, **read_options)


def write_forecast(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """forecast the steps after the end of a table with a trained run"""
    from tsfast.forecasting.io.atomic_files import write_atomically
    from tsfast.forecasting.io.writing import encode_forecast_csv

    _add_run_argument(parser)
    parser.add_argument("--out", type=Path, metavar="CSV", help="where to write the forecast (default: print it)")
    add_plot_arguments(parser)
    add_input_arguments(parser)
    args = parser.parse_args(argv)
    read_options = get_read_options(parser, args)

    image_path = get_image_path(args, "forecast")
    check_output_paths([args.out, image_path], args.run, args.file)
    run, table = _load_run_and_table(args, read_options)
    content = encode_forecast_csv(run.forecast(table, missing=read_options["missing"]))
    if image_path:
        from tsfast.forecasting.plots import plot_forecast

        save_image(plot_forecast(run, table, args.plot_columns, missing=read_options["missing"]), image_path)
    if args.out:
        write_atomically(args.out, content)
    else:
        sys.stdout.buffer.write(content)


def evaluate_run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """back-test a trained run on a table"""
    from tsfast.forecasting import evaluate
    from tsfast.forecasting.io.atomic_files import write_atomically
    from tsfast.forecasting.io.writing import encode_csv
    from tsfast.forecasting.reports import format_evaluation_report

    _add_run_argument(parser)
    parser.add_argument(
        "--start",
        metavar="TIME",
        help="the first time to forecast (default: only rows that the run did not learn from)",
    )
    parser.add_argument("--stride", type=int, default=1, metavar="N", help="steps between forecasts (default: 1)")
    parser.add_argument("--season", type=int, metavar="N", help="steps that the seasonal baseline repeats")
    parser.add_argument("--out", type=Path, metavar="CSV", help="save every prediction, with its dates")
    parser.add_argument("--errors", type=Path, metavar="CSV", help="save the errors of every series and step")
    add_plot_arguments(parser)
    add_input_arguments(parser)
    args = parser.parse_args(argv)
    read_options = get_read_options(parser, args)

    image_path = get_image_path(args, "evaluation")
    check_output_paths([args.out, args.errors, image_path], args.run, args.file)
    run, table = _load_run_and_table(args, read_options)
    result = evaluate(
        run, table, start=args.start, stride=args.stride, season=args.season, missing=read_options["missing"]
    )
    print(format_evaluation_report(result))
    if image_path:
        from tsfast.forecasting.plots import plot_evaluation

        save_image(plot_evaluation(run, result, args.plot_columns), image_path)
    if args.out:
        write_atomically(args.out, encode_csv(result.predictions()))
    if args.errors:
        write_atomically(args.errors, encode_csv(result.by_step.reset_index().astype({"series": "category"})))


def export_run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """write a trained run as one ONNX file, with its scaler and calendar inside"""
    from tsfast.forecasting import Run, export

    _add_run_argument(parser)
    parser.add_argument("out", type=Path, metavar="ONNX", help="the file to write, such as model.onnx")
    args = parser.parse_args(argv)

    check_output_paths([args.out], args.run)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision operators that it lacks
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        export(Run.load(args.run), args.out)
    print(f"Saved {args.out}")
