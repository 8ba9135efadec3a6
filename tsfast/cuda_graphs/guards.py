"""A snapshot of the Python state that a module's call reads, flattened so that one pass compares all of it."""

import contextlib
import operator
from collections.abc import Iterator
from itertools import chain, repeat
from types import MethodType
from typing import Any

from torch import Tensor, nn

from tsfast.cuda_graphs.signature import CONSTANT_TYPES

MISSING: Any = object()
_get_requires_grad = operator.attrgetter("requires_grad")


def _is_same_value(actual: Any, expected: Any) -> bool:
    if actual is expected:
        return True
    is_comparable = type(actual) in CONSTANT_TYPES or type(actual) is MethodType
    return is_comparable and type(actual) is type(expected) and actual == expected


class Guards:
    """Filled by the `add_` methods, then fixed by `take_snapshot`."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # parameters, buffers and tensor attributes
        self.batch_norm_buffers: list[Tensor] = []  # the only ones among them that a call may write
        self._parameter_dicts: list[dict[str, Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._empty_dicts: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self._entry_dicts: list[dict[str, Any]] = []
        self._entry_keys: list[str] = []
        self._attribute_owners: list[Any] = []
        self._attribute_names: list[str] = []
        self._added: set[tuple[int, str | None]] = set()

    def _is_new(self, owner: Any, name: str | None = None) -> bool:
        key = id(owner), name
        is_new = key not in self._added
        self._added.add(key)
        return is_new

    def add_container(self, container: dict[Any, Any] | list[Any]) -> None:
        """Guard every item."""
        if not self._is_new(container):
            return
        if isinstance(container, list):
            self._lists.append(container)
        else:
            (self._dicts if container else self._empty_dicts).append(container)

    def add_parameter_dict(self, parameters: dict[str, Any]) -> None:
        if self._is_new(parameters, "parameters"):
            self._parameter_dicts.append(parameters)
            self.add_container(parameters)

    def add_name(self, owner: Any, name: str) -> Any:
        """Guard one entry of a dict, or one attribute of any other object. Return its value, or `MISSING`."""
        is_dict = isinstance(owner, dict)
        value = owner.get(name, MISSING) if is_dict else getattr(owner, name, MISSING)
        if self._is_new(owner, name):
            (self._entry_dicts if is_dict else self._attribute_owners).append(owner)
            (self._entry_keys if is_dict else self._attribute_names).append(name)
        return value

    def add_tensor(self, tensor: Tensor) -> None:
        if self._is_new(tensor):
            self.tensors.append(tensor)

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        registered_ids = {id(parameter) for container in self._parameter_dicts for parameter in container.values()}
        return [x for x in self.tensors if x.requires_grad and id(x) in registered_ids]  # type: ignore[misc]

    def _read_values(self) -> list[Any]:
        return [
            *chain.from_iterable(map(dict.values, self._dicts)),
            *chain.from_iterable(self._lists),
            *self._read_entries(),
            *map(getattr, self._attribute_owners, self._attribute_names, repeat(MISSING)),
        ]

    def _read_entries(self) -> Iterator[Any]:
        return map(dict.get, self._entry_dicts, self._entry_keys, repeat(MISSING))

    def _read_memory_layouts(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.tensors), *map(Tensor.stride, self.tensors)]

    def _drop_redundant_entries(self) -> None:
        guarded_ids = set(map(id, self._dicts))
        entries = [
            entry for entry in zip(self._entry_dicts, self._entry_keys, strict=True) if id(entry[0]) not in guarded_ids
        ]
        self._entry_dicts, self._entry_keys = [container for container, _ in entries], [key for _, key in entries]

    def take_snapshot(self) -> None:
        self._drop_redundant_entries()
        self._values, self._memory_layouts = self._read_values(), self._read_memory_layouts()
        self._requires_grad = list(map(_get_requires_grad, self.tensors))
        self._dict_copies = [dict(container) for container in (*self._dicts, *self._empty_dicts)]
        self._entry_values = list(self._read_entries())
        # While the storages live, no other tensor can get their addresses.
        self._storages = [tensor.untyped_storage() for tensor in self.tensors]

    def has_moved_tensors(self) -> bool:
        return self._read_memory_layouts() != self._memory_layouts

    def check(self) -> bool:
        """Whether everything is as in the snapshot."""
        values = self._read_values()
        if len(values) != len(self._values) or any(self._empty_dicts):
            return False
        if not all(map(operator.is_, values, self._values)):
            if not all(map(_is_same_value, values, self._values)):
                return False
            self._values = values
        return list(map(_get_requires_grad, self.tensors)) == self._requires_grad and not self.has_moved_tensors()

    @contextlib.contextmanager
    def restore_snapshot(self) -> Iterator[None]:
        """Restore the guarded dicts, which hold modes, settings, children and hooks, for a block."""
        with contextlib.ExitStack() as stack:
            if not self.check():
                for container, contents in zip((*self._dicts, *self._empty_dicts), self._dict_copies, strict=True):
                    stack.enter_context(_replace_contents(container, contents))
                for container, key, value in zip(self._entry_dicts, self._entry_keys, self._entry_values, strict=True):
                    if container.get(key, MISSING) is not value:
                        contents = {
                            name: item for name, item in {**container, key: value}.items() if item is not MISSING
                        }
                        stack.enter_context(_replace_contents(container, contents))
            yield

    @contextlib.contextmanager
    def substitute_parameters(self, parameters: list[nn.Parameter], substitutes: list[Tensor]) -> Iterator[None]:
        """Put `substitutes` wherever a module holds `parameters`, for a block."""
        by_id = dict(zip(map(id, parameters), substitutes, strict=True))
        with contextlib.ExitStack() as stack:
            for container in self._parameter_dicts:
                contents = {name: by_id.get(id(parameter), parameter) for name, parameter in container.items()}
                stack.enter_context(_replace_contents(container, contents))
            yield


@contextlib.contextmanager
def _replace_contents(container: dict[Any, Any], contents: dict[Any, Any]) -> Iterator[None]:
    def assign_contents(new_contents: dict[Any, Any]) -> None:
        for key in container.keys() - new_contents.keys():
            del container[key]
        container.update(new_contents)

    previous = dict(container)
    assign_contents(contents)
    try:
        yield
    finally:
        assign_contents(previous)
