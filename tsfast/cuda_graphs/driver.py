"""Every CUDA call of capture and replay. Tests register a driver for the CPU that has the same methods."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast import _compat
from tsfast.cuda_graphs.conditions import NotReplayableError


class MemoryUse(NamedTuple):
    reserved_bytes: int
    free_bytes: int


class CudaDriver:
    """For one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._default_stream = torch.cuda.default_stream(device)
        self._capture_stream = torch.cuda.Stream(device, priority=-1)
        self._workspace_pool = torch.cuda.graph_pool_handle()
        self._workspace_graphs: list[torch.cuda.CUDAGraph] = []
        self.generator = torch.cuda.default_generators[device.index]

    def check_stream(self) -> None:
        """All graphs share cuBLAS's workspace, so they must run on one stream. A capture never uses this one."""
        if torch.cuda.current_device() != self._device.index:
            raise NotReplayableError(f"{self._device} is not the current device")
        if torch.accelerator.current_stream(self._device.index).stream_id != self._default_stream.stream_id:
            raise NotReplayableError("it runs on a side stream, or inside another capture")

    def allocate_staging_buffer(self, element_count: int) -> Tensor:
        """CPU memory for key samples, from which a copy does not block."""
        return torch.empty(element_count, dtype=torch.int64, device="cpu", pin_memory=True)

    def release_cached_memory(self) -> MemoryUse:
        """A graph's pool cannot use the blocks that eager calls have left in the allocator's cache."""
        torch.cuda.empty_cache()
        return MemoryUse(torch.cuda.memory_reserved(self._device), torch.cuda.mem_get_info(self._device)[0])

    @contextlib.contextmanager
    def capture_graph(self, pool_owner: Any) -> Iterator[Any]:
        """Capture the block into the yielded graph, in the memory pool of the graph `pool_owner` or in a new one."""
        pool = torch.cuda.graph_pool_handle() if pool_owner is None else pool_owner.pool()
        self._allocate_blas_workspace()
        try:
            with self._capture_into(pool) as graph:
                yield graph
        except BaseException:
            # If `capture_end` raised, the allocator still routes to the pool, and the generator is still in capture
            # mode. The end of another capture resets the generator.
            _compat.end_allocation_to_pool(self._device, pool)
            self._allocate_blas_workspace()
            raise

    def _allocate_blas_workspace(self) -> None:
        """Put the capture stream's cuBLAS workspace into a pool that is never freed.

        Graphs hold its address, and PyTorch drops the workspace when a graph is destroyed or Inductor captures one.
        """
        matrix = torch.empty(32, 32, dtype=torch.float32, device=self._device)
        multiply = functools.partial(F.linear, matrix, matrix, matrix[0])
        multiply() @ matrix  # creating this thread's handles is not capturable
        with self._capture_into(self._workspace_pool) as graph:
            multiply() @ matrix
        self._workspace_graphs.append(graph)

    @contextlib.contextmanager
    def _capture_into(self, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # collecting another graph would invalidate this capture
                gc.disable()
                stack.callback(gc.enable)
            self._capture_stream.wait_stream(self._default_stream)
            stack.callback(self._default_stream.wait_stream, self._capture_stream)
            stack.enter_context(torch.cuda.stream(self._capture_stream))
            # `thread_local` lets a DataLoader's thread pin memory meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            yield graph


DRIVER_CLASSES: dict[str, Any] = {} if torch.version.hip else {"cuda": CudaDriver}


def has_active_device() -> bool:
    """False while no tensor can be on a device with a driver, so that CPU calls skip all other checks."""
    return torch.cuda.is_initialized() or "cpu" in DRIVER_CLASSES


@functools.cache
def get_driver(device: torch.device) -> CudaDriver:
    return DRIVER_CLASSES[device.type](device)
