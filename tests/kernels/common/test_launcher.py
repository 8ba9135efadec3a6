"""A repeated launch skips Triton's dispatch, and must reach the binary that Triton would select."""

import contextlib
import types
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
from triton.runtime import JITFunction

from tests.kernels.common.support import launch_scale, record_driver_calls, scale_kernel
from tsfast_kernels.common import launcher


def launch_each(cases):
    """The driver's calls, and the number of launches that went through Triton's dispatch."""
    with (
        record_driver_calls() as calls,
        mock.patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as dispatch,
    ):
        for case in cases:
            launch_scale(**case)
    return calls, sum(not call.kwargs["warmup"] for call in dispatch.call_args_list)


@pytest.mark.parametrize(
    "cases",
    [
        [{}, {"offset": 1}, {"dtype": torch.float16}, {"block": 32}],
        [{"factor": 2}, {"factor": 2.0}],
        [{"factor": 1}, {"factor": True}, {"factor": 1.0}],
        [{"term": 3}, {"term": 3.0}],
    ],
    ids=["tensors and options", "int and float", "bool", "inside a tuple"],
)
def test_each_specialization_is_dispatched_once(offline, cases):
    calls, dispatch_count = offline(launch_each, cases * 2)
    assert dispatch_count == len({call.binary_hash for call in calls}) == len(cases)
    assert calls[: len(cases)] == calls[len(cases) :]


def test_a_cached_call_takes_any_grid(offline):
    calls, dispatch_count = offline(launch_each, [{"grid": (1,)}, {"grid": (2, 3)}, {"grid": (4, 5, 6)}])
    assert ([call.grid for call in calls], dispatch_count) == ([(1, 1, 1), (2, 3, 1), (4, 5, 6)], 1)


class Terms(NamedTuple):
    first: float


def launch_with_named_tuples():
    with record_driver_calls() as calls:
        for term in (3, 3.0, 3, 3.0):
            launcher.launch(scale_kernel, (1,), torch.empty(16), 2, Terms(term), BLOCK=16)
    return [call.binary_hash for call in calls]


def test_types_count_inside_named_tuples(offline):
    hashes = offline(launch_with_named_tuples)
    assert hashes[0] == hashes[2] != hashes[1] == hashes[3]


def launch_in_two_streams():
    with record_driver_calls() as calls:
        launch_scale()
        triton.runtime.driver.active.get_current_stream = lambda device: 7
        launch_scale()
    return [call.stream for call in calls]


def test_a_cached_call_uses_the_current_stream(offline):
    assert offline(launch_in_two_streams) == [0, 7]


def launch_with_temporary_hook():
    names = []

    def record_name(metadata):
        names.append(metadata.get()["name"])

    with record_driver_calls():
        launch_scale()
        triton.knobs.runtime.launch_enter_hook.add(record_name)
        launch_scale()
        triton.knobs.runtime.launch_enter_hook.remove(record_name)
        launch_scale()
    return names


def test_a_cached_call_runs_launch_hooks(offline):
    assert offline(launch_with_temporary_hook) == ["scale_kernel"]


def launch_with_late_tensor():
    with record_driver_calls(), mock.patch.object(launcher, "_pointer_counts", {}):
        launcher.launch(scale_kernel, (1,), torch.empty(16), 2, torch.empty(1), BLOCK=16)


def test_a_tensor_after_a_scalar_is_rejected(offline):
    with pytest.raises(TypeError, match="tensor arguments of scale_kernel must precede"):
        offline(launch_with_late_tensor)


@pytest.mark.parametrize(("current_index", "expected"), [(0, [3, "run", "exit"]), (3, ["run"])])
def test_a_launch_enters_the_device_of_its_tensors(monkeypatch, current_index, expected):
    events = []

    @contextlib.contextmanager
    def enter_device(index):
        events.append(index)
        yield
        events.append("exit")

    monkeypatch.setattr(torch.cuda, "device", enter_device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current_index)
    monkeypatch.setattr(launcher, "_HAS_SEVERAL_GPUS", True)
    monkeypatch.setattr(launcher, "INTERPRETED", True)
    kernel = types.SimpleNamespace(run=lambda *args, **options: events.append("run"))
    launcher.launch(kernel, (1,), types.SimpleNamespace(get_device=lambda: 3))
    assert events == expected
