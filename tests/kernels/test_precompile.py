"""`precompile_kernels` submits the kernels that the real call launches, and changes nothing."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import tsfast
from tests.harness.driver import use_fake_gpu
from tests.harness.workloads import use_kernels
from tests.kernels.support import DEVICE
from tsfast.ops import precompile
from tsfast.ops.dry_run import DryRunError, run_without_effects
from tsfast_kernels import common
from tsfast_kernels.common import launcher


def create_model(name, device="cpu"):
    model = getattr(tsfast.models, name)(2, 2, 2, 24, 12, 6, d_model=16, n_heads=2, d_ff=32, dropout=0.1)
    inputs = [torch.randn(2, length, width, device=device) for length in (24, 18) for width in (2, 4)]
    return model.to(device), tuple(inputs)


@contextlib.contextmanager
def record_submissions():
    """Yields a list with the calls of each dry run. Nothing is compiled, and each dry run finds nothing new."""
    submissions = []
    with (
        use_fake_gpu("sm_90", build=False),
        use_kernels(),
        mock.patch.object(common, "submit_compilations", lambda calls: submissions.append(calls) or 0),
        mock.patch.object(common, "start_hashing_triton"),
        mock.patch.object(precompile, "_can_precompile", lambda x: True),
        mock.patch.dict(precompile._backoffs, clear=True),
    ):
        yield submissions


def list_specializations(name, mode):
    """Those of the dry run, and those of the real call."""
    model, inputs = create_model(name)
    model.train(mode != "inference")
    with record_submissions() as submissions, torch.inference_mode(mode == "inference"):
        with launcher.record_launches() as real_calls:
            with torch.autocast("cpu", enabled=mode == "autocast"):
                precompile.precompile_kernels(model, inputs, {})
                output = model(*inputs)
            if output.requires_grad:
                output.backward(torch.zeros_like(output))
        return [[call.get_specialization() for call in calls] for calls in (*submissions, real_calls)]


@pytest.mark.parametrize("mode", ["training", "autocast", "inference"])
@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
def test_the_dry_run_lists_the_launches_of_the_real_call(offline, name, mode):
    actual, expected = offline(list_specializations, name, mode)
    assert expected
    assert actual == expected


def count_dry_runs(call_count):
    module, x = tsfast.nn.SeriesDecomp(3), torch.randn(1, 8, 4)
    with record_submissions() as submissions:
        for _ in range(call_count):
            precompile.precompile_kernels(module, (x,), {})
    return len(submissions)


def test_dry_runs_that_find_nothing_become_rare(offline):
    assert offline(count_dry_runs, 3) == 3
    assert offline(count_dry_runs, 1000) <= 13


def precompile_with_wrong_shape():
    with record_submissions() as submissions:
        precompile.precompile_kernels(tsfast.nn.SeriesDecomp(3), (torch.randn(8),), {})
    return submissions


def test_an_error_is_left_to_the_real_call(offline):
    assert offline(precompile_with_wrong_shape) == [[]]


def get_generator_states():
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if DEVICE.type == "cuda" else [])]


@pytest.mark.parametrize("backend_name", ["reference", "triton"])
@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
def test_a_dry_run_has_no_side_effects(name, backend_name):
    model, inputs = create_model(name, DEVICE)
    leaves, events = [*model.parameters(), inputs[0].requires_grad_()], []
    for leaf in leaves:
        leaf.register_hook(events.append)
    for module in model.modules():
        module.register_forward_hook(lambda *args: events.append(args))
    expected = copy.deepcopy((model.state_dict(), inputs, get_generator_states()))
    with tsfast.use_backend(backend_name), launcher.record_launches():
        run_without_effects(model, type(model).forward, inputs, {}, inputs[0])
    torch.testing.assert_close((model.state_dict(), inputs, get_generator_states()), expected, rtol=0, atol=0)
    assert not events
    assert all(leaf.grad is None for leaf in leaves)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda module, x: x[0].add_(1), "existed before"),
        (lambda module, x: module.weight.data.zero_(), "existed before"),
        (lambda module, x: module.counter.add_(1), "existed before"),
        (lambda module, x: x.sum().item(), "reads tensor data"),
        (lambda module, x: torch.randperm(3), "draws random numbers"),
    ],
)
def test_a_dry_run_stops_before_a_side_effect(forward, message):
    module, x = nn.Linear(2, 2), torch.ones(2, 2)
    module.counter = torch.zeros(())
    expected = copy.deepcopy((x, module.weight, module.counter, torch.get_rng_state()))
    with pytest.raises(DryRunError, match=message):
        run_without_effects(module, forward, (x,), {}, x)
    torch.testing.assert_close((x, module.weight, module.counter, torch.get_rng_state()), expected, rtol=0, atol=0)


def test_an_unwritten_output_is_a_valid_index():
    indices, x = [], torch.ones(2)
    run_without_effects(
        nn.Identity(), lambda module, x: indices.append(x.new_empty(99, dtype=torch.int64)), (x,), {}, x
    )
    assert not indices[0].any()
