"""Compilation ahead of a launch and on demand, its errors, and the notice about a long wait."""

import contextlib
import io
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import wait
from unittest import mock

import pytest
import torch
import triton
from triton.compiler import ASTSource

from tests.kernels.common.support import launch_scale, record_driver_calls, scale_kernel
from tsfast_kernels import KernelError
from tsfast_kernels.common import assembler, compilation, launcher, worker

needs_workers = pytest.mark.skipif(not compilation.count_workers(), reason="needs two cores")


def record_calls(cases):
    with launcher.record_launches() as calls:
        for case in cases:
            launch_scale(**case)
    return calls


def submit_and_launch(cases, cache_directory):
    """For an empty cache and then a full one: the counts of submissions, workers, own compilations and launches."""
    counts = []
    for _ in range(2):
        with (
            record_driver_calls() as driver_calls,
            mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(cache_directory)),
            mock.patch.object(compilation, "Worker", side_effect=compilation.Worker) as start_worker,
            mock.patch.object(ASTSource, "make_ir", autospec=True, side_effect=ASTSource.make_ir) as make_ir,
        ):
            submission_counts = [compilation.submit_compilations(record_calls(cases)) for _ in range(2)]
            for future in compilation._futures.values():
                future.result()
            for case in cases:
                launch_scale(**case)
        counts.append((submission_counts, start_worker.called, make_ir.call_count, len(driver_calls)))
    return counts


@needs_workers
def test_workers_compile_each_specialization_unless_it_is_cached(offline, tmp_path):
    cases = [{"factor": 2}, {"factor": 3}, {"factor": 2.0}, {"offset": 1}]
    assert offline(submit_and_launch, cases, tmp_path) == [([3, 0], True, 0, 4), ([3, 0], False, 0, 4)]


PRINT_KERNEL_HASHES = """
import importlib, pkgutil, triton, tsfast_kernels
for module in pkgutil.walk_packages(tsfast_kernels.__path__, "tsfast_kernels."):
    for name, value in vars(importlib.import_module(module.name)).items():
        if isinstance(value, triton.JITFunction):
            print(name, value.cache_key)
"""


def list_kernel_hashes():
    """In this process, and in one with a worker's stub of PyTorch."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(PRINT_KERNEL_HASHES)
    script = f"import runpy; runpy.run_path({worker.__file__!r})['_stub_torch']()\n{PRINT_KERNEL_HASHES}"
    return output.getvalue(), subprocess.check_output([sys.executable, "-c", script], text=True)


def test_every_kernel_has_the_same_source_hash_in_a_worker(offline):
    expected, actual = offline(list_kernel_hashes)
    assert expected
    assert actual == expected


def launch_while_the_pool_is_busy():
    """Each thread of the pool is blocked, so the launches must compile their kernels themselves."""
    is_launched, cases = threading.Event(), [{}, {"offset": 1}]
    compilation.start_hashing_triton()
    with record_driver_calls() as driver_calls:
        for _ in range(compilation.count_workers()):
            compilation._get_executor().submit(is_launched.wait, 60)
        compilation.submit_compilations(record_calls(cases))
        futures = list(compilation._futures.values())
        for case in cases:
            launch_scale(**case)
        is_launched.set()
    return [future.cancelled() for future in futures], len(driver_calls)


@needs_workers
def test_a_launch_does_not_wait_for_other_kernels(offline):
    assert offline(launch_while_the_pool_is_busy) == ([True, True], 2)


def test_a_recorded_launch_holds_no_tensor():
    x = torch.empty(16)
    get_tensor = weakref.ref(x)
    with launcher.record_launches() as calls:
        launcher.launch(scale_kernel, (1,), x, 2, (3,), BLOCK=16)
    del x
    assert (len(calls), get_tensor()) == (1, None)


def launch_invalid_kernel():
    with record_driver_calls():
        if compilation.count_workers():
            compilation.submit_compilations(record_calls([{"block": 3}, {}]))
            wait(compilation._futures.values())
        launch_scale(block=3)


def test_the_launch_raises_the_error_that_ended_a_worker(offline):
    with pytest.raises(KernelError, match=r"scale_kernel cannot be built .*power of 2"):
        offline(launch_invalid_kernel)


def launch_without_shared_memory():
    with record_driver_calls(), mock.patch.object(triton.compiler.compiler, "max_shared_mem", lambda device: -1):
        launch_scale()


def test_the_launch_raises_a_resource_error(offline):
    with pytest.raises(KernelError, match=r"scale_kernel cannot be built .*shared memory"):
        offline(launch_without_shared_memory)


def launch_miscompiled_kernel():
    with (
        record_driver_calls() as calls,
        mock.patch.multiple(assembler, FAULTY=True, is_miscompiled=lambda ptx: ".entry" in ptx),
        pytest.raises(KernelError, match="miscompiles wgmma operands"),
    ):
        launch_scale()
    return calls


def test_a_miscompiled_kernel_is_not_launched(offline):
    assert offline(launch_miscompiled_kernel) == []


def test_a_long_wait_logs_one_line_before_it_ends(monkeypatch):
    messages, is_logged = [], threading.Event()
    monkeypatch.setattr(compilation._logger, "warning", lambda *args: (messages.append(args[0]), is_logged.set()))
    notice = compilation._WaitNotice()
    with notice.measure_wait():
        pass
    assert not messages
    monkeypatch.setattr(compilation, "NOTICE_DELAY", 0.0)
    for _ in range(2):
        with notice.measure_wait():
            assert is_logged.wait(60)
    assert len(messages) == 1
    assert "compiling GPU kernels" in messages[0]
