"""Print each kernel's registers, spills and shared memory, compiled for each architecture. Needs no GPU.

    python -m bench.resources --target sm_90 --dtype bfloat16 --length 2880

Instructions and barriers are static counts in the binary, so a loop body counts once. Resident programs are those that
fit on one SM at a time.
"""

import argparse
import os
from functools import partial

_ROW_TEMPLATE = "{:<22}{:<8}{:<10}{:<40}{:>6}{:>10}{:>9}{:>10}{:>8}{:>13}{:>14}{:>10}{:>10}"


def main() -> None:
    os.environ["TRITON_INTERPRET"] = "0"  # Triton reads it on import
    import torch

    from tests.harness import workloads
    from tests.harness.driver import TARGETS
    from tests.harness.resources import compile_binaries, count_instructions, count_resident_programs, read_resources

    cases = {
        "measure": workloads.run_measure,
        "exact_measure": partial(workloads.run_measure, form="exact"),
        "attention": workloads.run_attention,
        "causal_attention": partial(workloads.run_attention, causal=True),
        "masked_attention": partial(workloads.run_attention, masked=True),
        "auto_correlation": workloads.run_auto_correlation,
        "decomposition": workloads.run_decomposition,
        "fused_decomposition": partial(workloads.run_decomposition, residual=True),
    }
    shape = {"batch": 32, "length": 720, "heads": 8, "width": 64}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--target", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument(
        "--dtype", nargs="+", choices=["float32", "float16", "bfloat16"], default=["float32", "bfloat16"]
    )
    for name, size in shape.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    args = parser.parse_args()
    shape = {name: getattr(args, name) for name in shape}

    columns = [
        "warps",
        "registers",
        "spill B",
        "shared B",
        "load B",
        "matrix unit",
        "instructions",
        "barriers",
        "resident",
    ]
    print(_ROW_TEMPLATE.format("case", "target", "dtype", "kernel", *columns))
    for case in args.case:
        for target in args.target:
            for dtype in args.dtype:
                if target == "sm_75" and dtype == "bfloat16":
                    continue  # sm_75 has no bfloat16
                for kernel in compile_binaries(target, cases[case], getattr(torch, dtype), **shape):
                    resources = read_resources(kernel)
                    counts = *count_instructions(kernel), count_resident_programs(resources, target) or ""
                    print(_ROW_TEMPLATE.format(case, target, dtype, *resources, *counts), flush=True)


if __name__ == "__main__":
    main()
