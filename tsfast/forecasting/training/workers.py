"""The processes that train together: one, or those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Workers:
    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def wrap_model(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model) if self.world_size > 1 else model

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every process rank 0's batch-norm statistics, so that all score the model that is saved."""
        if self.world_size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)


@contextmanager
def join_workers(device: torch.device) -> Iterator[Workers]:
    """Use the caller's process group, or else the one that torchrun describes in the environment."""
    owns_group = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    if owns_group:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield Workers(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Workers()
    finally:
        if owns_group:
            dist.destroy_process_group()
