"""The table of keys that ProbSparse scores each query against."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tsfast._compat import is_tracing
from tsfast.backends.reference.dropout import LOW_32_BITS, mix_bits

type Sampler = Callable[[int, tuple[int, ...], torch.device, int | None], Tensor]  # as `draw_cpu_sample`


class _ThreadSampler(threading.local):
    sampler: Sampler | None = None


_thread_sampler = _ThreadSampler()


@contextlib.contextmanager
def use_sampler(sampler: Sampler) -> Iterator[None]:
    """Call `sampler` in place of `draw_cpu_sample` in this thread, so that a CUDA graph can take samples as inputs."""
    previous, _thread_sampler.sampler = _thread_sampler.sampler, sampler
    try:
        yield
    finally:
        _thread_sampler.sampler = previous


def _hash_sample(seed: int, key_count: int, shape: tuple[int, ...], device: torch.device | str) -> Tensor:
    state = mix_bits(torch.full((), (seed ^ (seed >> 32)) & LOW_32_BITS, dtype=torch.int64, device=device))
    state = mix_bits(state ^ torch.full((), key_count, dtype=torch.int64, device=device))
    for size in shape:
        state = mix_bits(state[..., None] ^ torch.arange(size, device=device))
    return state % key_count


_hash_sample_cached = functools.lru_cache(maxsize=32)(_hash_sample)


def draw_cpu_sample(key_count: int, shape: tuple[int, ...], device: torch.device, seed: int | None) -> Tensor:
    """Draw or hash a sample on the CPU, and copy it to `device` without blocking."""
    if seed is None:
        sample = torch.randint(key_count, shape)
    else:
        sample = _hash_sample_cached(seed, key_count, shape, "cpu").clone()
    if sample.is_cpu and device.type == "cuda":
        return sample.pin_memory().to(device, non_blocking=True)
    return sample.to(device)


def sample_keys(
    keys: int, shape: tuple[int, ...], device: torch.device, *, seed: int | None = None, on_device: bool = False
) -> Tensor:
    """Indices below `keys`, drawn with replacement: [L,n] for a sample per query, or [n] for one shared by all.

    By default this is the hosts' own draw from the default generator. With `on_device`, in compiled graphs and in
    graphs that the caller captures, it uses the device's generator. With `seed` it is a hash, the same everywhere.
    """
    if not is_tracing() and not (on_device and seed is None):
        if _thread_sampler.sampler is not None:
            return _thread_sampler.sampler(keys, shape, device, seed)
        if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
            return draw_cpu_sample(keys, shape, device, seed)
    return torch.randint(keys, shape, device=device) if seed is None else _hash_sample(seed, keys, shape, device)
