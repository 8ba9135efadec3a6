"""Write the tables and charts of docs/ and the README from the result files, and print the project's targets.

python -m bench.report
"""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench import store, tables
from bench.charts import draw_chart
from bench.device_results import DeviceResults, load_results
from bench.targets import format_targets

_GROUP_TITLES = {"step": "Whole steps", "operator": "Operators", "layer": "Layers", "forecasting": "Forecasting"}
_NO_GPU_RESULTS = "No GPU results are stored. `make gpu-report` measures them."
_NO_CPU_RESULTS = "No CPU results are stored. `make bench-headline` measures them."
_NO_OP_RESULTS = "No op tables from a GPU are stored. `make gpu-report` measures them."
_PROFILED_MODELS = ("nf_autoformer", "nf_informer")


def fill_block(path: Path, marker: str, paragraphs: Iterable[str]) -> None:
    """Replace the text between two HTML comments. Empty paragraphs are dropped."""
    start, end = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    before, _, remainder = path.read_text(encoding="utf-8").partition(start)
    _, end_marker, after = remainder.partition(end)
    if not end_marker:
        raise SystemExit(f"{path} has no {start} ... {end} block to fill")
    path.write_text("\n\n".join([before + start, *filter(None, paragraphs), end + after]), encoding="utf-8")


def _format_case_sections(results: DeviceResults) -> list[str]:
    sections = {title: tables.format_cases(results, group) for group, title in _GROUP_TITLES.items()}
    sections["Cases that tsfast loses"] = tables.format_losses(results)
    sections["Absent or failed"] = tables.format_failures(results)
    paragraphs = [f"### {title}\n\n{table}" for title, table in sections.items() if table]
    return [f"## {results.device}", results.describe_setup(), *paragraphs]


def write_docs(devices: list[DeviceResults], results_directory: Path, root: Path) -> None:
    gpus = [results for results in devices if results.is_gpu]
    cpus = [results for results in devices if not results.is_gpu]
    headline, gpu_block, cpu_block, op_block = [], [], [], []

    for stale_chart in root.glob("docs/charts/*.svg"):
        stale_chart.unlink()
    for results in gpus:
        chart_path = f"charts/{results.path.stem}.svg"
        has_chart = draw_chart(results, root / "docs" / chart_path)
        chart_link = f"![Time of a training step on {results.device}]({{}}{chart_path})" if has_chart else ""
        setup, summary = results.describe_setup(), tables.format_gpu_summary(results)
        if not headline:
            legend = f"Wall time in fp32. Arrows lead from stock to patched. {setup}"
            headline += [chart_link.format("docs/"), tables.format_gpu_training(results), summary, legend]
        gpu_block += [setup, chart_link.format(""), tables.format_gpu_training(results, with_launches=True), summary]
        gpu_block += [tables.format_gpu_inference(results), tables.format_other_gpu_steps(results)]
        gpu_block.append(tables.format_operators(results))
        profiled_cases = [c for c in results.select_cases("step", is_headline_step=True) if c.name in _PROFILED_MODELS]
        if any(op_tables := [tables.format_ops(results, case) for case in profiled_cases]):
            op_block += [f"Patched training steps in fp32 on {setup}", *op_tables]
    for results in cpus:
        cpu_block += [results.describe_setup(), tables.format_cpu_training(results), tables.format_operators(results)]
    cpu_setups = " ".join(results.describe_setup() for results in cpus)

    fill_block(
        root / "README.md", "headline", [*(headline or [_NO_GPU_RESULTS]), tables.format_cpu_summary(cpus), cpu_setups]
    )
    benchmarks_page = root / "docs/benchmarks.md"
    fill_block(benchmarks_page, "gpu", gpu_block or [_NO_GPU_RESULTS])
    fill_block(benchmarks_page, "cpu", cpu_block or [_NO_CPU_RESULTS])
    fill_block(benchmarks_page, "counts", [tables.format_counts(results_directory / store.COUNTS_FILE)])
    fill_block(benchmarks_page, "accuracy", [tables.format_accuracy(results_directory / "accuracy.csv")])
    case_sections = [section for results in devices for section in _format_case_sections(results)]
    fill_block(root / "docs/benchmark-cases.md", "cases", case_sections)
    fill_block(root / "docs/profiling.md", "ops", op_block or [_NO_OP_RESULTS])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=store.RESULTS_DIRECTORY, help="the directory of result files")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1], help="where README.md and docs/ are")
    parser.add_argument("--no-docs", action="store_true", help="only print the targets and the cases that tsfast loses")
    args = parser.parse_args(argv)
    if not args.results.is_dir():
        parser.error(f"--results must be a directory, got {args.results}")

    devices = load_results(args.results)
    for results in devices:
        losses = tables.format_losses(results) or "tsfast loses no measured case."
        print(results.describe_setup(), format_targets(results), losses, sep="\n\n", end="\n\n")
    if not args.no_docs:
        write_docs(devices, args.results, args.root)


if __name__ == "__main__":
    main()
