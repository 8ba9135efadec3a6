"""Count the launches and bytes of one training step on the triton backend. Needs no GPU.

python -m bench.counts                        # every model, into bench/results/counts.csv
python -m bench.counts nf_informer --list     # one model, with each launch of the patched step
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import cases, store
from bench.counts.recording import Launch, record_launches
from bench.workloads import models
from tsfast.hosts.report import format_table
from tsfast.testing.stock import MissingHostError


def list_step_launches(case: cases.Case, variant: str) -> list[Launch]:
    """Forward, a squared loss and backward. One earlier step fills the model's caches."""
    example = models.build_example(case, variant)
    model = example.model.to("meta").train()
    inputs = {name: x.to("meta") for name, x in example.inputs.items()}
    with record_launches() as launches:
        for _ in range(2):
            launches.clear()
            model.zero_grad()
            example.forecast(model, inputs).square().mean().backward()
    return launches


def format_launches(launches: list[Launch]) -> str:
    return format_table([("launch", "MB"), *((launch.name, f"{launch.byte_count / 1e6:.3f}") for launch in launches)])


def main(argv: Sequence[str] | None = None) -> None:
    names = list(dict.fromkeys(model.name for model in cases.MODELS))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(names)} (default: all)")
    parser.add_argument(
        "--list", nargs="?", const="tsfast", choices=("tsfast", "stock", "models"), help="list this variant's launches"
    )
    parser.add_argument("--results", type=Path, default=store.RESULTS_DIRECTORY, help="the directory of result files")
    args = parser.parse_args(argv)
    if unknown := set(args.models) - set(names):
        parser.error(f"no model is named {', '.join(sorted(unknown))}; choose from {', '.join(names)}")

    table = [("model", "shape", "variant", "launches", "GB moved")]
    for case in cases.list_counted_cases():
        for variant in case.variants if case.name in (args.models or names) else ():
            try:
                launches = list_step_launches(case, variant)
            except MissingHostError as error:
                print(f"{case.name}, {case.shape} is skipped: it {error}")
                break
            if variant == args.list:
                print(f"{case.name}, {case.shape}, {variant}", format_launches(launches), "", sep="\n")
            gigabytes = sum(launch.byte_count for launch in launches) / 1e9
            row = {"case": case.id, "variant": variant, "status": "ok", "launch_count": len(launches), "gb": gigabytes}
            store.merge_row(args.results / store.COUNTS_FILE, row | {"torch": torch.__version__}, store.COUNT_COLUMNS)
            table.append((case.name, case.shape, variant, str(len(launches)), f"{gigabytes:.3f}"))
    print("Counts of one fp32 training step without the optimizer, on the triton backend. Nothing is timed.")
    print(format_table(table))


if __name__ == "__main__":
    main()
