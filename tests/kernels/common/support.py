"""A small kernel, and a fake GPU that lists what reaches its launcher."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl

from tests.harness.driver import TARGETS, FakeDriver
from tsfast_kernels.common import compilation, launcher


@triton.jit
def scale_kernel(x, factor, terms, BLOCK: tl.constexpr, IS_NEGATED: tl.constexpr = False):
    pointers = x + tl.arange(0, BLOCK)
    values = tl.load(pointers) * factor + terms[0]
    tl.store(pointers, -values if IS_NEGATED else values)


def launch_scale(factor=2, term=3, dtype=torch.float32, offset=0, block=16, grid=(1,)):
    x = torch.empty(64, dtype=dtype)[offset:]
    launcher.launch(scale_kernel, grid, x, factor, (term,), BLOCK=block)


class DriverCall(NamedTuple):
    binary_hash: str
    grid: tuple[int, ...]
    stream: int
    arguments: Any


@contextlib.contextmanager
def record_driver_calls(target="sm_80"):
    """Yields the list of `DriverCall`s, and starts as a new process does, apart from Triton's cache on disk."""
    calls = []

    def create_launcher(source, metadata):
        def launch(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            if enter_hook is not None:
                enter_hook(launch_metadata)
            calls.append(DriverCall(metadata.hash, (x, y, z), stream, repr(arguments[1:])))

        return launch

    driver = FakeDriver(TARGETS[target])
    driver.launcher_cls = create_launcher
    scale_kernel.device_caches.clear()
    with mock.patch.object(triton.runtime.driver, "_active", driver), mock.patch.object(compilation, "_futures", {}):
        yield calls
