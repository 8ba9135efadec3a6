"""Compile kernels: on demand in the launching thread, or ahead of their launch in worker processes."""

import contextlib
import copy
import functools
import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import assembler
from .device import KernelError
from .worker import Worker, can_start_workers

MAX_WORKER_COUNT = 8
NOTICE_DELAY = 3.0  # seconds that launches wait for the compiler, in all, before the process logs why

_logger = logging.getLogger("tsfast")


@dataclass(frozen=True, slots=True)
class _TensorDescription:
    """What Triton specializes on, without the tensor's memory. The method names are Triton's."""

    dtype: torch.dtype
    address: int
    storage_bytes: int

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return self.storage_bytes


class KernelCall(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    device_index: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    def run(self, *, warmup: bool) -> Any:
        """Go through Triton's dispatch on the current device, and return the binary. `warmup` skips the launch."""
        return self.kernel.run(*self.args, grid=self.grid, warmup=warmup, enable_fp_fusion=True, **self.options)

    def get_specialization(self) -> tuple[Any, ...]:
        """A key that two calls on the current device share if and only if they need the same binary."""
        device = triton.runtime.driver.active.get_current_device()
        *_, bind_arguments = self.kernel.device_caches[device]
        _, *specialization = bind_arguments(*self.args, **self.options)
        return id(self.kernel), device, repr(specialization)

    def drop_tensors(self) -> "KernelCall":
        args = [
            _TensorDescription(x.dtype, x.data_ptr(), x.untyped_storage().nbytes()) if isinstance(x, Tensor) else x
            for x in self.args
        ]
        return self._replace(args=tuple(args))


# The specializations that have been compiled or submitted. The value is None once nothing is left to wait for.
_futures: dict[tuple[Any, ...], Future[None] | None] = {}


def count_workers() -> int:
    """The number of processes that compile ahead of the launches. On one core they would only add their start-up."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, MAX_WORKER_COUNT) if core_count > 1 and can_start_workers() else 0


@functools.cache
def _get_executor() -> ThreadPoolExecutor:
    """Each thread waits for one worker process at a time."""
    return ThreadPoolExecutor(count_workers(), thread_name_prefix="tsfast-compile")


@functools.cache
def start_hashing_triton() -> Future[str]:
    """Every cache key includes a hash of Triton's own files. Computing it releases the GIL, for up to a second."""
    return _get_executor().submit(triton.runtime.cache.triton_key)


def _forget_threads() -> None:
    _get_executor.cache_clear()
    start_hashing_triton.cache_clear()
    _futures.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


class _CacheMissError(Exception):
    """Triton found no binary on disk, and was about to compile in this process."""


def _raise_cache_miss(*args: Any) -> None:
    raise _CacheMissError


class _Batch:
    """Compilations that share worker processes, which start at the first cache miss and end with the batch."""

    def __init__(self) -> None:
        self._idle_workers: SimpleQueue[Worker] = SimpleQueue()

    def prepare_binary(self, call: KernelCall) -> None:
        """Fill Triton's caches. Only the launching thread loads the binary, since another may be capturing a graph."""
        hash(call.kernel)  # the kernel keeps the hash of its source, and its copy inherits it
        kernel = copy.copy(call.kernel)  # it shares the dictionary of binaries
        kernel.compile = self._load_or_compile
        with torch.cuda.device(call.device_index):
            binary = call._replace(kernel=kernel).run(warmup=True)
            triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)  # Triton 3.6 builds a C module here

    def _load_or_compile(self, source: Any, target: Any, options: dict[str, Any]) -> Any:
        source.make_ir = _raise_cache_miss
        with contextlib.suppress(_CacheMissError):
            return triton.compile(source, target, options)
        try:
            worker = self._idle_workers.get_nowait()
        except Empty:
            worker = Worker()
        try:
            worker.compile_kernel(source, target, options)
        except BaseException:
            worker.close()
            raise
        self._idle_workers.put(worker)
        return triton.compile(source, target, options)

    def close_workers(self, futures: list[Future[None]]) -> None:
        wait(futures)
        while not self._idle_workers.empty():
            self._idle_workers.get().close()


def submit_compilations(calls: list[KernelCall]) -> int:
    """Start compiling the binaries that `calls` need and this process lacks, and return their number."""
    missing_calls = {}
    for call in calls:
        with torch.cuda.device(call.device_index):
            if (specialization := call.get_specialization()) not in _futures:
                missing_calls[specialization] = call
    if len(missing_calls) > 1:
        start_hashing_triton().result()
        batch, executor, futures = _Batch(), _get_executor(), []
        # The longest source goes first, so that no slow compilation starts when the others are ending.
        for specialization, call in sorted(missing_calls.items(), key=lambda item: -len(item[1].kernel.src)):
            futures.append(executor.submit(batch.prepare_binary, call))
            _futures[specialization] = futures[-1]
        executor.submit(batch.close_workers, futures)
    return len(missing_calls)


class _WaitNotice:
    """Logs one line for the process, while the wait that exceeds `NOTICE_DELAY` is still going on."""

    def __init__(self) -> None:
        self._total_seconds = 0.0
        self._log_once = functools.cache(self._log)

    def _log(self) -> None:
        _logger.warning(
            "tsfast is compiling GPU kernels for these shapes; later runs load them from %s", triton.knobs.cache.dir
        )

    @contextlib.contextmanager
    def measure_wait(self) -> Iterator[None]:
        start = time.monotonic()
        timer = threading.Timer(NOTICE_DELAY - self._total_seconds, self._log_once)
        with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._total_seconds += time.monotonic() - start


_wait_notice = _WaitNotice()


def _wait_for_binary(call: KernelCall, future: Future[None] | None) -> None:
    """A compilation that has not started, or has failed, runs in this thread, where its error can be raised."""
    if future is not None and not future.cancel():
        wait([future])
    call.run(warmup=True)


def compile_and_launch(call: KernelCall) -> Any:
    """Launch through Triton's dispatch on the current device, and return the binary."""
    try:
        specialization = call.get_specialization()
        if specialization not in _futures or _futures[specialization] is not None:
            with _wait_notice.measure_wait():
                _wait_for_binary(call, _futures.get(specialization))
            _futures[specialization] = None
        if (
            assembler.FAULTY
            and (binary := call.run(warmup=True))
            and assembler.is_miscompiled(binary.asm.get("ptx", ""))
        ):
            raise RuntimeError(
                f"ptxas in Triton {triton.__version__} miscompiles wgmma operands with different row pitches; "
                "upgrade to Triton 3.9"
            )
        return call.run(warmup=False)
    except Exception as error:  # Triton has no common class for failures to compile, to link and to load
        raise KernelError(f"{call.kernel.__name__} cannot be built or loaded", error) from error
