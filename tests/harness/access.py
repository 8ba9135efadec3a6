"""Check each memory access of interpreted kernels for out-of-bounds addresses, races and undefined values."""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle, _get_np_dtype

from tests.harness.interpreter import wrap_method

NO_PROGRAM, SEVERAL_PROGRAMS = 0, -1
BF16_NAN = 0x7FC0
INTEGER_POISON = 0x55


class AccessError(AssertionError):
    pass


class AccessLog:
    """For each element of a storage: the program that accessed it, and its barrier count at the last access."""

    def __init__(self, size):
        # Zeroed pages cost nothing until touched, so a storage may be huge and sparse.
        self.program = np.zeros(size, np.int32)
        self.phase = np.zeros(size, np.int16)

    def record_access(self, indices, program, phase):
        previous = self.program[indices]
        self.program[indices] = np.where((previous == NO_PROGRAM) | (previous == program), program, SEVERAL_PROGRAMS)
        self.phase[indices] = phase

    def require_ordered(self, indices, program, phase, description):
        previous = self.program[indices]
        if ((previous != NO_PROGRAM) & (previous != program)).any():
            raise AccessError(f"race between programs: {description}")
        # The threads of a program run in no fixed order, and which of them owns an element is the compiler's choice.
        if ((previous == program) & (self.phase[indices] == phase)).any():
            raise AccessError(f"race within a program: {description}, with no barrier between")


class Storage:
    def __init__(self, tensor):
        self.start = tensor.untyped_storage().data_ptr()
        self.end = self.start + tensor.untyped_storage().nbytes()
        self.itemsize = tensor.element_size()
        size = (self.end - self.start) // self.itemsize
        self.is_in_view = np.zeros(size, bool)
        self.reads, self.writes = AccessLog(size), AccessLog(size)

    def add_view(self, tensor):
        torch.from_numpy(self.is_in_view).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(True)


class AccessChecker:
    """Wrappers for the interpreter's methods; each takes the method that it wraps first."""

    def begin_launch(self, original, executor, args, kwargs):
        args, kwargs = original(executor, args, kwargs)
        self.storages, self.program, self.phase = {}, NO_PROGRAM, 0
        for tensor in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor):
                self.storages.setdefault(tensor.untyped_storage().data_ptr(), Storage(tensor)).add_view(tensor)
        return args, kwargs

    def begin_program(self, original, builder, *index):
        self.program, self.phase = self.program + 1, 0
        return original(builder, *index)

    def count_barrier(self, original, builder):
        self.phase += 1
        return original(builder)

    def find_elements(self, pointers, mask, access_type):
        """Yields the storage and elements that the active lanes address, or nothing if no lane is active."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        storage = next((s for s in self.storages.values() if s.start <= low and high < s.end), None)
        if storage is None:
            raise AccessError(f"{access_type} out of bounds")
        indices = (addresses - storage.start) // storage.itemsize
        if not storage.is_in_view[indices].all():
            raise AccessError(f"{access_type} outside the view")
        yield storage, indices

    def check_load(self, original, builder, pointers, mask, other, *args):
        for storage, indices in self.find_elements(pointers, mask, "load"):
            storage.writes.require_ordered(indices, self.program, self.phase, "load after a store")
            storage.reads.record_access(indices, self.program, self.phase)
        return original(builder, pointers, mask, _create_poison_values(pointers) if other is None else other, *args)

    def check_store(self, original, builder, pointers, values, mask, *args):
        for storage, indices in self.find_elements(pointers, mask, "store"):
            if np.unique(indices).size != indices.size:
                raise AccessError("race within a program: one store names an address twice")
            storage.writes.require_ordered(indices, self.program, self.phase, "store after a store")
            storage.reads.require_ordered(indices, self.program, self.phase, "store after a load")
            storage.writes.record_access(indices, self.program, self.phase)
        return original(builder, pointers, values, mask, *args)

    def reject_atomic(self, *_):
        raise AccessError("atomic update: its order would differ from run to run")


def _create_poison_values(pointers):
    """Masked lanes without `other` are undefined on a GPU; the interpreter would make them zero."""
    dtype = pointers.get_element_ty()
    value = BF16_NAN if dtype == tl.bfloat16 else np.nan if dtype.is_floating() else INTEGER_POISON
    return TensorHandle(np.full(pointers.data.shape, value, _get_np_dtype(dtype)), dtype)


@contextlib.contextmanager
def _poison_allocations():
    """In deterministic mode `torch.empty` is filled with NaN, which exposes outputs that were never written."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports all of Inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


@contextlib.contextmanager
def checked():
    """Fail, before the access happens, on one that is out of bounds, racy or atomic; make undefined values NaN."""
    checker = AccessChecker()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_poison_allocations())
        for owner, name, wrapper in [
            (GridExecutor, "_init_args_hst", checker.begin_launch),
            (InterpreterBuilder, "set_grid_idx", checker.begin_program),
            (InterpreterBuilder, "create_barrier", checker.count_barrier),
            (InterpreterBuilder, "create_masked_load", checker.check_load),
            (InterpreterBuilder, "create_masked_store", checker.check_store),
            (InterpreterBuilder, "create_atomic_rmw", checker.reject_atomic),
        ]:
            stack.enter_context(mock.patch.object(owner, name, wrap_method(owner, name, wrapper)))
        yield
