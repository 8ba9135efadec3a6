"""Helpers for launch configurations, which are pure functions of shape, dtype and hardware, each beside its kernel.

Nothing is tuned at run time. Upper-case keys of `Options` are a kernel's `tl.constexpr` parameters. Lengths affect them
only through powers of two, which bounds the number of compilations.
"""

import functools
from collections.abc import Mapping

import torch

from .device import Hardware

Options = Mapping[str, int]

MAX_HEAD_DIM = 256
MAX_SPLITS = 32  # programs that share one series, such as the keys of a head
MIN_DOT_SIZE = 16  # of each axis of a `tl.dot` operand
CACHE_LINE_BYTES = 128
L2_BUDGET_BYTES = 16 << 20  # the part of the L2 cache that the working sets of all programs may fill

cache_config = functools.lru_cache(maxsize=1024)


# `triton.cdiv` and `triton.next_power_of_2` cost microseconds a call.
def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def fit_block(size: int, min_block: int, max_block: int) -> int:
    """The smallest power of two that covers `size`, clamped to [`min_block`, `max_block`]."""
    return max(min_block, min(next_power_of_2(size), max_block))


def count_warps(thread_count: int, gpu: Hardware) -> int:
    return max(1, min(thread_count, 1024) // (64 if gpu.is_amd else 32))


def limit_registers(register_count: int, gpu: Hardware) -> dict[str, int]:
    """The option that caps the registers per thread. Only NVIDIA's compiler has one."""
    return {} if gpu.is_amd else {"maxnreg": register_count}


def get_dot_dtype(dtype: torch.dtype, gpu: Hardware) -> torch.dtype:
    """On sm_75, Triton uses no tensor cores and converts the operands of `tl.dot` to fp32."""
    return torch.float32 if gpu.arch == 75 else dtype


def _count_working_sets_in_l1(working_set_bytes: int, gpu: Hardware) -> int:
    """A working set is what one program reads repeatedly. The L1 cache is about the unused shared memory."""
    return gpu.shared_memory * 7 // 8 // working_set_bytes


def count_resident_threads(working_set_bytes: int, gpu: Hardware) -> int:
    """Threads per program, such that the working sets of the programs that share an SM fit in its L1 cache."""
    working_set_count = _count_working_sets_in_l1(working_set_bytes, gpu)
    return 256 if working_set_count >= 4 else 512 if working_set_count >= 2 else 1024


def partition_rows(row_count: int, block: int, series_count: int, working_set_bytes: int, gpu: Hardware) -> int:
    """Rows per program, as a multiple of `block`, for `series_count` series of `row_count` rows.

    A series is split only to occupy the SMs, or if its working set exceeds L1. Adjacent programs then share a working
    set, so that those in use at one time fit in L2.
    """
    programs_per_sm = min(_count_working_sets_in_l1(working_set_bytes, gpu), 4)
    programs_per_series = max(1, gpu.sm_count * max(programs_per_sm, 1) // series_count)
    if not programs_per_sm:
        programs_per_series = max(programs_per_series, ceil_div(gpu.sm_count * working_set_bytes, L2_BUDGET_BYTES))
    return ceil_div(row_count, programs_per_series * block) * block
