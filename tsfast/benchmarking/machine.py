"""The measured device: its name, software versions, allocator, cache size and copy bandwidth."""

import ctypes
import functools
import platform
import re
from pathlib import Path

import torch

from tsfast.benchmarking.timing import measure_seconds

_ASSUMED_CPU_CACHE_BYTES = 32 << 20  # PyTorch does not report the size of a CPU's cache
_MIN_COPY_BYTES = 256 << 20
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_device_name(device: torch.device) -> str:
    """A CPU's name includes the instruction set that ATen uses, such as "AMD EPYC (AVX-512)"."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    model_name = re.sub(r"\((R|TM)\)| Processor", "", match[1]) if match else platform.machine()
    instruction_set = torch.backends.cpu.get_cpu_capability().replace("AVX512", "AVX-512")
    return f"{model_name} ({instruction_set})"


def describe_software(device: torch.device) -> str:
    from importlib import metadata

    parts = [f"torch {torch.__version__}"]
    for package in ["triton"] * (device.type == "cuda") + ["neuralforecast", "transformers"]:
        if (distribution := next(iter(metadata.distributions(name=package)), None)) is not None:
            parts.append(f"{package} {distribution.version}")
    if device.type == "cpu":
        parts.append(f"{torch.get_num_threads()} threads")
    return "; ".join(parts)


def retain_heap() -> bool:
    """Make glibc retain freed memory for the rest of this process. Returns False for another C library.

    By default each large tensor gets a new mapping, whose page faults can cost more than the arithmetic on it.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))


def prefault_heap(byte_count: int) -> None:
    """Touch `byte_count` bytes, so that a retained heap does not grow by fragmentation during a timed call."""
    torch.ones(byte_count, dtype=torch.uint8, device="cpu")


def get_cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else _ASSUMED_CPU_CACHE_BYTES


@functools.cache
def measure_copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in the fastest of several rounds of copies that exceed the cache."""
    source = torch.ones(max(4 * get_cache_bytes(device), _MIN_COPY_BYTES), dtype=torch.uint8, device=device)
    target = torch.zeros_like(source)
    copy_count = 20 if device.type == "cuda" else 1
    seconds = min(measure_seconds(lambda: target.copy_(source), device, copy_count) for _ in range(4))
    return 2 * source.nbytes / seconds
