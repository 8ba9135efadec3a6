"""Peak memory of a call, including the memory that its CUDA graphs retain."""

import gc
import itertools

import torch

from tsfast.benchmarking.timing import Call, synchronize_device
from tsfast.benchmarking.trace import record_trace

# Replay starts after two eager calls, with a capture and a verified first replay.
GPU_WARMUP_CALL_COUNT = 5
_DEFAULT_POOL_ID = (0, 0)


def _get_idle_pool_bytes() -> int:
    """Bytes that CUDA graph pools reserve and no live tensor occupies. A replay writes its temporaries there."""
    gc.collect()
    torch.cuda.empty_cache()  # releases the pools of deleted graphs
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if tuple(segment["segment_pool_id"]) != _DEFAULT_POOL_ID
    )


def warm_up(call: Call, device: torch.device, gpu_call_count: int = GPU_WARMUP_CALL_COUNT) -> int:
    """Run `call` until kernels are compiled and graphs are captured. Returns the bytes that the graphs retain.

    What the first call allocates outside of graph pools, such as an optimizer's state, is not counted.
    """
    if device.type != "cuda":
        call()
        return 0
    initial_pool_bytes = _get_idle_pool_bytes()
    call()
    gc.collect()
    initial_bytes = initial_pool_bytes + torch.cuda.memory_allocated(device)
    for _ in range(gpu_call_count - 1):
        call()
    return max(0, _get_idle_pool_bytes() + torch.cuda.memory_allocated(device) - initial_bytes)


def measure_peak_bytes(call: Call, device: torch.device) -> int:
    """The peak of PyTorch's allocator during `call`, less what was allocated before it."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        initial_bytes = torch.accelerator.memory_allocated(device)
        call()
        synchronize_device(device)
        return torch.accelerator.max_memory_allocated(device) - initial_bytes
    with record_trace(device, profile_memory=True) as trace:
        call()
    return max(itertools.accumulate(trace.get_allocation_sizes(), initial=0))
