"""A driver for the CPU with the hazards of CUDA graphs.

A capture records ATen calls and kernel launches with their tensors, and leaves no effect. A replay runs the calls
into the same memory without any of the model's Python, and destroys what the other graphs of its pool hold.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tsfast import _compat
from tsfast.cuda_graphs.driver import MemoryUse
from tsfast.cuda_graphs.observer import get_storage_address
from tsfast_kernels.common import launcher


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def alias_memory(tree):
    """A graph holds addresses: it sees neither version counters nor a later assignment to `.data`."""
    return tree_map_only(torch.Tensor, lambda x: x.data, tree)


class RecordedGraph(_compat.DispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.calls, self.allocations, self.read_addresses, self.overwritten = pool, [], [], set(), []
        pool.append(self)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        # Batch norm's schemas do not declare that it writes its statistics.
        written = args if "batch_norm" in str(operator) else _compat.get_written_arguments(operator, args, kwargs)
        self.overwritten += [(x.data, x.clone()) for x in list_tensors(written)]
        recorded_args, recorded_kwargs = alias_memory((args, kwargs))
        result = operator(*args, **kwargs)
        input_addresses = {get_storage_address(x) for x in list_tensors((args, kwargs))}
        allocated = [None if get_storage_address(x) in input_addresses else x.data for x in list_tensors(result)]
        self.allocations += [x for x in allocated if x is not None]
        self.read_addresses |= input_addresses
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags or "empty" in str(operator)):
            self.calls.append((operator, recorded_args, recorded_kwargs, allocated))
        return result

    def record_launch(self, launch, kernel, grid, device_index, args, options):
        """Kernels write only to tensors that the capture has allocated, so nothing has to be undone."""
        with _disable_current_modes():
            launch(kernel, grid, device_index, args, options)
            recorded_args = tuple(x.data if isinstance(x, torch.Tensor) else x for x in args)
        self.read_addresses |= {get_storage_address(x) for x in recorded_args if isinstance(x, torch.Tensor)}
        self.calls.append((launch, (kernel, grid, device_index, recorded_args, options), {}, []))

    def undo_capture(self):
        own_addresses = set(map(get_storage_address, self.allocations))
        for x, value in reversed(self.overwritten):
            if get_storage_address(x) not in own_addresses and not torch.equal(x, value):
                x.copy_(value)

    def destroy_contents(self):
        for x in self.allocations:
            x.untyped_storage().fill_(255)

    def replay(self):
        for graph in self.pool:
            if graph is self or not any(get_storage_address(x) in self.read_addresses for x in graph.allocations):
                graph.destroy_contents()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, allocated in self.calls:
                results = list_tensors(operator(*args, **kwargs))
                for destination, result in zip(allocated, results, strict=True):
                    if destination is not None:
                        destination.copy_(result)


class CpuDriver:
    generator = torch.default_generator

    def __init__(self, device):
        self.device = device

    def check_stream(self):
        pass

    def allocate_staging_buffer(self, element_count):
        return torch.full((element_count,), -1)

    def release_cached_memory(self):
        return MemoryUse(reserved_bytes=0, free_bytes=1 << 40)

    @contextlib.contextmanager
    def capture_graph(self, pool_owner):
        graph = RecordedGraph([] if pool_owner is None else pool_owner.pool)
        record_launch = functools.partial(graph.record_launch, launcher._launch_on_current_device)
        with (
            torch.random.fork_rng(devices=()),
            mock.patch.object(launcher, "_launch_on_current_device", record_launch),
            graph,
        ):
            yield graph
        graph.undo_capture()
