"""When graphs are captured and freed, and what a failed capture leaves behind."""

import copy
import gc
import inspect
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import tsfast
from tests.cuda_graphs.support import ModelPair, SmallModel, count_replays, get_eager_reason, run_training_step
from tsfast.cuda_graphs import capture, disable_replay, driver, unit


@pytest.fixture
def pair(device):
    return ModelPair(SmallModel(dropout=0.2), device)


@pytest.fixture
def captures(monkeypatch):
    """The captures that are alive."""
    alive = weakref.WeakSet()

    def create_capture(*args):
        alive.add(result := capture.Capture(*args))
        return result

    monkeypatch.setattr(unit, "Capture", create_capture)
    return alive


def test_the_third_call_of_a_signature_replays(pair, captures):
    for batch_size in (2, 3, 4, 5, 2):
        pair.check(batch_size=batch_size)
    assert not captures
    pair.check(batch_size=2)
    assert tsfast.get_replay_report(pair.replayed).replayed == {"": 1}


def test_a_replay_runs_none_of_the_models_python(pair, monkeypatch):
    pair.check_until_replayed()
    monkeypatch.setattr(nn.Linear, "_call_impl", None, raising=False)
    assert run_training_step(pair.replayed, torch.randn(2, 12, 3, device=pair.device)).isfinite().all()


def test_the_number_of_captures_is_bounded(pair, captures, monkeypatch):
    monkeypatch.setattr(unit, "MAX_CAPTURES", 2)
    monkeypatch.setattr(unit, "INITIAL_CAPTURE_CREDIT", 3)
    for batch_size in (2, 3, 4, 5):
        for _ in range(3):
            pair.check(batch_size=batch_size)
    assert len(captures) == 2
    assert "change too often" in get_eager_reason(pair.replayed)


@pytest.mark.parametrize(
    "release",
    [lambda pair: pair.replayed.double(), lambda pair: disable_replay(pair.replayed), lambda pair: vars(pair).clear()],
    ids=["to", "disable_replay", "deletion"],
)
def test_graphs_are_freed_without_the_garbage_collector(pair, captures, release):
    pair.check_until_replayed()
    output = run_training_step(pair.replayed, torch.randn(2, 12, 3, device=pair.device))
    gc.collect()
    gc.disable()
    try:
        release(pair)
        assert not captures
        assert output.grad_fn is not None
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_carry_no_graphs_and_capture_their_own(pair, duplicate):
    pair.check_until_replayed()
    pair.eager, pair.replayed = duplicate(pair.eager), duplicate(pair.replayed)
    assert count_replays(pair.replayed) == 0
    pair.check_until_replayed()


def test_the_class_keeps_its_name_and_signature(pair):
    assert isinstance(pair.replayed, SmallModel)
    assert repr(pair.replayed) == repr(pair.eager)
    assert inspect.signature(pair.replayed.forward) == inspect.signature(pair.eager.forward)
    disable_replay(pair.replayed)
    assert type(pair.replayed) is SmallModel
    assert vars(pair.replayed).keys() == vars(pair.eager).keys()


def test_the_environment_variable(pair, monkeypatch):
    x = torch.randn(2, 12, 3, device=pair.device)
    monkeypatch.setenv("TSFAST_CUDA_GRAPHS", "0")
    pair.replayed(x)
    assert get_eager_reason(pair.replayed) == "replay is turned off"
    monkeypatch.setenv("TSFAST_CUDA_GRAPHS", "off")
    with pytest.raises(ValueError, match="TSFAST_CUDA_GRAPHS must be 0 or 1"):
        pair.replayed(x)


def fail_inside_capture(monkeypatch, fail):
    capture_graphs = capture.Capture._capture_graphs

    def capture_after_failure(self, module, pool_owner):
        with self.driver.capture_graph(pool_owner):
            fail(torch.rand(2, device=self.call.device))
        capture_graphs(self, module, pool_owner)

    monkeypatch.setattr(capture.Capture, "_capture_graphs", capture_after_failure)


def test_a_failed_capture_warns_once_and_leaves_the_generator_usable(pair, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(tsfast.ReplayWarning, match="capture failed") as warnings:
        fail_inside_capture(patch, lambda x: x.sum().item())
        for _ in range(5):
            pair.check()
    assert [warning.category for warning in warnings].count(tsfast.ReplayWarning) == 1
    assert count_replays(pair.replayed) == 0
    ModelPair(SmallModel(dropout=0.2), pair.device).check_until_replayed()


def test_running_out_of_memory_means_eager_calls(pair, monkeypatch):
    def allocate_too_much(x):
        if x.is_cuda:
            x.new_empty(1 << 40)
        raise torch.OutOfMemoryError

    fail_inside_capture(monkeypatch, allocate_too_much)
    for _ in range(4):
        pair.check()
    assert "out of memory" in get_eager_reason(pair.replayed)


def test_graphs_leave_memory_for_an_eager_call(pair, monkeypatch):
    memory_uses = iter([driver.MemoryUse(0, 100), driver.MemoryUse(40, 60)])
    monkeypatch.setattr(driver.get_driver(pair.device), "release_cached_memory", lambda: next(memory_uses))
    for _ in range(4):
        pair.check()
    assert "too little memory" in get_eager_reason(pair.replayed)


def test_a_wrong_first_replay_is_never_used(pair, monkeypatch):
    capture_graphs = capture.Capture._capture_graphs

    def capture_stale_input(self, *args):
        static_inputs, self.static_inputs = self.static_inputs, [x + 1 for x in self.static_inputs]
        capture_graphs(self, *args)
        self.stale_inputs, self.static_inputs = self.static_inputs, static_inputs

    monkeypatch.setattr(capture.Capture, "_capture_graphs", capture_stale_input)
    with pytest.warns(tsfast.ReplayWarning, match="first replay differs"):
        for _ in range(4):
            pair.check()


def test_threads_get_their_own_results(pair):
    model = pair.replayed.eval().requires_grad_(False)
    inputs = torch.randn(8, 2, 12, 3, device=pair.device)
    expected, actual = [model(x) for x in inputs], {}
    threads = [threading.Thread(target=lambda i=i: actual.update({i: model(inputs[i])})) for i in range(len(inputs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close([actual[i] for i in range(len(inputs))], expected, rtol=0, atol=0)
