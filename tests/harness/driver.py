"""A fake GPU driver: the real launchers specialise and compile for a real target, and launches are only recorded.

Triton must have been imported with the interpreter off. Meta tensors serve as inputs.
"""

import contextlib
import types
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from tsfast_kernels.common.device import H100, Hardware, get_hardware

TARGETS = {
    "sm_75": Hardware(75, 40, 65_536),  # T4
    "sm_80": Hardware(80, 108, 166_912),  # A100
    "sm_86": Hardware(86, 82, 101_376),  # RTX 3090
    "sm_90": H100,
    "sm_100": Hardware(100, 148, 232_448),  # B200
    "sm_120": Hardware(120, 170, 101_376),  # RTX 5090
    "gfx942": Hardware("gfx942", 304, 65_536),  # MI300X
}
GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    variant: str  # Triton compiles once for each
    kernel: Any  # the compiled kernel, or None


class FakeDriver:
    def __init__(self, gpu):
        self.gpu = gpu
        self.utils = types.SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {
                "max_shared_mem": gpu.shared_memory,
                "multiprocessor_count": gpu.sm_count,
            },
        )

    def get_current_device(self):
        return self.gpu.arch  # Triton keys its caches on the device, so one process can serve every target

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("hip", self.gpu.arch, 64) if self.gpu.is_amd else GPUTarget("cuda", self.gpu.arch, 32)

    def launcher_cls(self, source, metadata):
        return lambda *_: None


@contextlib.contextmanager
def use_fake_gpu(target, build=True):
    """Yields the list of launches. Too much shared memory and an illegal grid raise, as they would on the GPU.

    With `build` off nothing is compiled, which is enough to count launches and variants.
    """
    launches = []
    run = JITFunction.run

    def record_launch(function, *args, grid, warmup, **options):
        if not all(1 <= size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
            raise ValueError(f"illegal grid {grid} for {function.__name__}")
        bind = function.device_caches[TARGETS[target].arch][-1]
        variant = repr(bind(*args, **options)[1:])
        kernel = run(function, *args, grid=grid, warmup=warmup, **options) if build else None
        if not warmup:
            launches.append(Launch(function.__name__, grid, variant, kernel))

    with (
        mock.patch.object(triton.runtime.driver, "_active", FakeDriver(TARGETS[target])),
        mock.patch.object(JITFunction, "run", record_launch),
    ):
        get_hardware.cache_clear()
        try:
            yield launches
        finally:
            get_hardware.cache_clear()
