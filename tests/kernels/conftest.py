import functools
import importlib
import inspect
import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def checked_interpreter():
    """Without a GPU the kernels run in the interpreter, under the access checks."""
    if torch.cuda.is_available():
        yield
        return
    from tests.harness import access, interpreter

    interpreter.install()
    with access.checked():
        yield


@pytest.fixture(scope="session")
def offline():
    """Call a function in a process where Triton compiles: it reads `TRITON_INTERPRET` once, on import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()  # starts the process
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture
def tf32():
    """Allow TF32 in PyTorch's matmul."""
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def override(monkeypatch):
    """Change a launch configuration, so that small inputs reach the branches that large ones take.

    `override(target, value)` replaces the result of a configuration function, and `override(target, BLOCK=32)` some of
    its options. `target` is the function or, if that is unique in `tsfast_kernels`, its name.
    """
    package = importlib.import_module("tsfast_kernels")
    modules = [
        importlib.import_module(module.name) for module in pkgutil.walk_packages(package.__path__, "tsfast_kernels.")
    ]

    def override_config(target, value=None, **options):
        name = target if isinstance(target, str) else target.__name__
        functions = {vars(module)[name] for module in modules if inspect.isroutine(vars(module).get(name))}
        if isinstance(target, str):
            functions = {function for function in functions if function.__module__.endswith(".config")} or functions
            assert len(functions) == 1, f"{len(functions)} functions are named {name}"
            (target,) = functions

        @functools.wraps(target)
        def run_replacement(*args, **kwargs):
            return {**target(*args, **kwargs), **options} if options else value

        importers = [module for module in modules if vars(module).get(name) is target]
        assert importers, f"no module of tsfast_kernels refers to {target}"
        for module in importers:
            monkeypatch.setattr(module, name, run_replacement)

    return override_config
