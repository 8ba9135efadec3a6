"""`tsfast bench OPERATOR --shape B,L,H,E`"""

import argparse
import math
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from tsfast.benchmarking import machine, timing
from tsfast.benchmarking.operators import OPERATOR_VARIANTS, OPERATORS, OperatorCase, Shape
from tsfast.benchmarking.results import OperatorResult, format_results, plot_results
from tsfast.benchmarking.workload import DTYPES, MODES
from tsfast.ops.backend import select_backend
from tsfast.testing import stock

_SIZE = r"[1-9]\d*"
_BASELINE_DESCRIPTIONS = {
    "neuralforecast": "Stock is NeuralForecast's operator.",
    "authors": "Stock is the authors' operator, from TSFAST_HOSTS.",
    None: "No host is installed, so the baseline is tsfast's reference backend, which takes quadratic time.",
}


def _parse_shape(text: str) -> Shape:
    if not re.fullmatch(rf"{_SIZE}(, *{_SIZE}){{3}}", text):
        raise argparse.ArgumentTypeError(f"expected four positive integers B,L,H,E, such as 32,720,8,64, got {text!r}")
    return Shape(*map(int, text.split(",")))


def _parse_lengths(text: str) -> list[int]:
    if not re.fullmatch(rf"{_SIZE}(, *{_SIZE})*", text):
        raise argparse.ArgumentTypeError(f"expected positive integers, such as 96,336,720, got {text!r}")
    return list(dict.fromkeys(map(int, text.split(","))))


def _parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    add = parser.add_argument
    add("operator", choices=OPERATORS, metavar="OPERATOR", help=", ".join(OPERATORS))
    add("--shape", type=_parse_shape, required=True, metavar="B,L,H,E", help="batch, length, heads, head dimension")
    add("--lengths", type=_parse_lengths, metavar="L,L,...", help="sweep these lengths instead of the shape's L")
    add("--dtype", choices=DTYPES, default="fp32")
    add("--mode", choices=MODES, default="train", help="train includes the backward pass (default: train)")
    add("--baselines", nargs="*", choices=OPERATOR_VARIANTS[1:], metavar="NAME", help=", ".join(OPERATOR_VARIANTS[1:]))
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--seconds", type=float, default=timing.DEFAULT_SECONDS, help="the time to spend on each row (default: 0.5)")
    add("--json", type=Path, metavar="FILE", help="save the results in pytest-benchmark's format")
    add("--plot", type=Path, metavar="FILE", help="save a plot of time and memory against the length")
    args = parser.parse_args(argv)

    if not 0 < args.seconds < math.inf:
        parser.error(f"--seconds must be positive and finite, got {args.seconds}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    if args.operator == "decomposition" and "sdpa" in (args.baselines or ()):
        parser.error("--baselines sdpa applies only to prob_attention and auto_correlation")
    for flag, path in {"--json": args.json, "--plot": args.plot}.items():
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{flag} must be a file in an existing directory, got {path}")
    packages = ["pytest", "pytest_benchmark", "tqdm"] + ["matplotlib"] * (args.plot is not None)
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ModuleNotFoundError(f"tsfast bench needs {', '.join(missing)}: install tsfast-kernels[bench]")
    if args.plot is not None:
        from matplotlib.backend_bases import FigureCanvasBase

        if (args.plot.suffix[1:].lower() or "png") not in FigureCanvasBase.get_supported_filetypes():
            parser.error(f"--plot must be an image file, such as plot.png or plot.svg, got {args.plot}")
    return args


def benchmark_shapes(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """time an operator at your shape, beside the stock code"""
    args = _parse_arguments(parser, argv)
    from tqdm import tqdm

    from tsfast.benchmarking.suite import run_suite

    device = torch.device(args.device) if args.device else machine.get_default_device()
    host = stock.find_operator_host(args.operator)
    shapes = [args.shape._replace(length=length) for length in args.lengths or [args.shape.length]]
    cases = [OperatorCase(args.operator, shape, args.dtype, args.mode, device, host) for shape in shapes]
    variants = cases[0].get_default_variants() if args.baselines is None else ("tsfast", *dict.fromkeys(args.baselines))
    has_warm_allocator = device.type == "cpu" and machine.retain_heap()
    results: list[OperatorResult] = []
    with tqdm(total=len(cases) * len(variants), unit="variant", leave=False, disable=None) as progress:

        def record_result(result: OperatorResult) -> None:
            results.append(result)
            progress.update()

        run_suite(cases, variants, args.seconds, args.json, record_result)

    passes = "forward and backward" if args.mode == "train" else "forward"
    sizes = f"B={args.shape.batch}, H={args.shape.heads}, E={args.shape.head_dim}"
    title = f"{args.operator}, {passes}, {args.dtype}, {sizes}, on {machine.get_device_name(device)}"
    head_dim = 0 if args.operator == "decomposition" else args.shape.head_dim
    backend = select_backend(torch.empty(1, dtype=DTYPES[args.dtype], device=device), head_dim)
    print(title)
    print(f"{backend} backend; {machine.describe_software(device)}" + "; warm allocator" * has_warm_allocator)
    print(f"{_BASELINE_DESCRIPTIONS[host]} Errors are relative to float64.\n")
    print(format_results(results))
    if args.plot is not None and any(result.measurement for result in results):
        plot_results(results, title, args.plot)
    if any(result.failure for result in results if result.variant == "tsfast"):
        raise SystemExit(1)
