"""The CPU overhead of each operator's forward and backward pass on the triton backend. Needs no GPU.

    python -m bench.cpu_overhead
    PYTHONPATH=OTHER:OTHER/kernels python bench/cpu_overhead.py     # the code of another checkout

The kernels compile for an H100, and everything down to the driver's launcher runs. That launcher does nothing, and the
tensors are small ones on the CPU, so a real launch and the upload of the key sample are not in the figure. The last row
is PyTorch's own overhead: a module whose autograd function only allocates.
"""

import argparse
import os
import time
import timeit
from collections.abc import Callable, Sequence
from unittest import mock

_CALLS_PER_REPEAT = 10


def measure_min_microseconds(call: Callable[[], object], repeats: int) -> float:
    """Process CPU time, which other work on the machine can only add to."""
    call()  # compiles
    times = timeit.repeat(call, timer=time.process_time, repeat=repeats, number=_CALLS_PER_REPEAT)
    return min(times) / _CALLS_PER_REPEAT * 1e6


def main(argv: Sequence[str] | None = None) -> None:
    shape = {"batch": 2, "length": 96, "heads": 8, "head_dim": 64}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, size in shape.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=size)
    parser.add_argument("--repeats", type=int, default=300, help=f"of {_CALLS_PER_REPEAT} calls each")
    args = parser.parse_args(argv)
    sizes = [getattr(args, name) for name in shape]
    if min(*sizes, args.repeats) < 1:
        parser.error("sizes and --repeats must be at least 1")

    os.environ["TRITON_INTERPRET"] = "0"  # Triton reads it on import
    import torch
    import triton

    import tsfast
    import tsfast_kernels
    from tests.harness.driver import TARGETS, FakeDriver

    class AllocateOnly(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, x: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(x)

        backward = forward

    class EmptyModule(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
            return (AllocateOnly.apply(x),)

    def build_training_call(
        module: torch.nn.Module, inputs: list[torch.Tensor], *extra_args: None
    ) -> Callable[[], object]:
        grad = torch.empty_like(inputs[0])

        def call() -> object:
            outputs = [x for x in module(*inputs, *extra_args) if x is not None]
            return torch.autograd.grad(outputs, inputs, [grad] * len(outputs))

        return call

    heads = [torch.empty(sizes, requires_grad=True) for _ in range(3)]
    series = [heads[0].detach().flatten(2).requires_grad_()]
    calls = {
        "ProbAttention": build_training_call(tsfast.nn.ProbAttention(False, 5), heads, None),
        "AutoCorrelation": build_training_call(tsfast.nn.AutoCorrelation(False, 3), heads, None),
        "SeriesDecomp": build_training_call(tsfast.nn.SeriesDecomp(25), series),
        "An empty module": build_training_call(EmptyModule(), series),
    }
    print(f"{os.path.dirname(tsfast.__file__)}; torch {torch.__version__}; triton {triton.__version__}")
    print(f"CPU time of forward plus backward at {sizes}, with launches stubbed. This is not GPU time.")
    with (
        mock.patch.object(triton.runtime.driver, "_active", FakeDriver(TARGETS["sm_90"])),
        mock.patch.object(tsfast_kernels, "supports", lambda device: True),
        tsfast.use_backend("triton"),
    ):
        for name, call in calls.items():
            print(f"{name:<16}{measure_min_microseconds(call, args.repeats):>6.0f} µs", flush=True)


if __name__ == "__main__":
    main()
