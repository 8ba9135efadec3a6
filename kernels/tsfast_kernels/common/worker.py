"""A process that compiles kernels into Triton's cache on disk. This file is also the script that the process runs.

Threads would not do: about a fifth of a compilation holds the GIL, and Triton 3.6 edits the global warning filters.
A worker cannot cause a wrong result, since the parent finds a binary only under the cache key that it computes itself.
"""

import contextlib
import importlib
import os
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import triton
import triton.runtime.cache


class Request(NamedTuple):
    module_name: str
    kernel_name: str
    source_args: tuple[Any, ...]  # of `ASTSource`, after the kernel
    target: Any
    options: dict[str, Any]
    triton_key: str  # the hash of Triton's own files, which takes up to a second to compute


class Worker:
    def __init__(self) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(child_connection.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[child_connection.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def compile_kernel(self, source: Any, target: Any, options: dict[str, Any]) -> None:
        """Return once the binary is in the cache. An error ends the process, and raises `EOFError` here."""
        source_args = (source.signature, source.constants, source.attrs)
        triton_key = triton.runtime.cache.triton_key()
        request = Request(source.fn.__module__, source.fn.__name__, source_args, target, options, triton_key)
        self._connection.send(tuple(request))  # unpickling the class would import this file a second time
        self._connection.recv()

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()


def can_start_workers() -> bool:
    """In a frozen or embedded interpreter, `sys.executable` is the application."""
    return os.name == "posix" and os.path.basename(sys.executable or "").startswith("python")


def _stub_torch() -> None:
    """Importing PyTorch takes seconds, and only the launch functions beside the kernels use it."""
    from unittest.mock import MagicMock

    torch = MagicMock(**{"cuda.device_count.return_value": 0})
    sys.modules.update({"torch": torch, "torch.nn": torch.nn, "torch.nn.functional": torch.nn.functional})


def _compile_request(request: Request) -> None:
    vars(triton.runtime.cache)["triton_key"] = lambda: request.triton_key
    kernel = getattr(importlib.import_module(request.module_name), request.kernel_name)
    triton.compile(triton.compiler.ASTSource(kernel, *request.source_args), request.target, request.options)


def _serve_requests(connection: Connection) -> None:
    _stub_torch()
    with contextlib.suppress(EOFError):
        while True:
            _compile_request(Request(*connection.recv()))
            connection.send(None)


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
