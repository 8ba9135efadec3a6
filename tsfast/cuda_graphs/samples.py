"""ProbSparse's key samples under replay: the CPU generator draws them before each replay, as an eager call would."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tsfast.cuda_graphs.driver import get_driver

_ALIGNMENT = 16  # elements; kernels are compiled for aligned tensors


class SampleRequest(NamedTuple):
    key_count: int
    shape: tuple[int, ...]
    constant: Tensor | None  # the sample itself, where a seed fixes it


class SampleTable:
    """All samples of one call in one buffer, so that a single copy takes them to the device."""

    def __init__(self, requests: list[SampleRequest], device: torch.device) -> None:
        self._requests, self._device = requests, device
        self._drawn_requests = [request for request in requests if request.constant is None]
        sizes = [math.prod(request.shape) for request in self._drawn_requests]
        self._slices, self._element_count = [], 0
        for size in sizes:
            self._slices.append(slice(self._element_count, self._element_count + size))
            self._element_count += -(-size // _ALIGNMENT) * _ALIGNMENT

    def allocate_device_buffer(self) -> Tensor:
        return torch.zeros(self._element_count, dtype=torch.int64, device=self._device)

    def draw_samples(self, generator: torch.Generator | None = None) -> Tensor | None:
        """A CPU buffer with fresh samples, or None if the call draws none."""
        if not self._drawn_requests:
            return None
        buffer = get_driver(self._device).allocate_staging_buffer(self._element_count)
        for request, elements in zip(self._drawn_requests, self._slices, strict=True):
            buffer[elements].random_(request.key_count, generator=generator)
        return buffer

    def create_sampler(self, buffer: Tensor) -> Callable[..., Tensor]:
        """A replacement for `sample_keys` that returns the samples in `buffer`, in order."""
        slices = iter(self._slices)
        samples: Iterator[Tensor] = (
            buffer[next(slices)].view(request.shape) if request.constant is None else request.constant
            for request in self._requests
        )
        return lambda *args: next(samples)
