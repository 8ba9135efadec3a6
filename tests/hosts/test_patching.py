"""`patch` with `include` and `exclude`, its internal errors, and `unpatch` after later changes."""

import copy
import functools
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import tsfast
from tests.hosts.copies import assert_same_call, create_module_pair, generate_heads, takes_fast_path
from tests.hosts.support import assert_same_numbers
from tsfast.cli import demo
from tsfast.hosts import recognition
from tsfast.hosts.adapters.research_operators import Operator
from tsfast.testing.examples import Sizes, build_neuralforecast_example


@pytest.mark.parametrize(
    ("selection", "is_selected"),
    [
        ({"include": "encoder"}, lambda name: name.startswith("encoder")),
        ({"exclude": ["decoder", "*_embedding"]}, lambda name: name.startswith("encoder")),
        (
            {"include": ["decoder"], "exclude": "*.cross_attention"},
            lambda name: name.startswith("decoder") and "cross_attention" not in name,
        ),
    ],
)
def test_include_and_exclude_select_modules_by_name(selection, is_selected):
    example = build_neuralforecast_example("Informer", Sizes())
    all_names = tsfast.patch(copy.deepcopy(example.model)).patched
    report = tsfast.patch(patched := copy.deepcopy(example.model), **selection)
    assert list(report.patched) == list(filter(is_selected, all_names))
    assert {name for name, module in patched.named_modules() if hasattr(module, "dialect")} == set(report.patched)
    assert_same_numbers(example, patched)


def test_a_bad_pattern_raises_before_anything_is_patched():
    model = build_neuralforecast_example("DLinear", Sizes()).model
    with pytest.raises(ValueError, match="exclude pattern 'encoder' matches no name"):
        tsfast.patch(model, exclude="encoder")
    with pytest.raises(TypeError, match="include must be a module name or a list of them, got SeriesDecomp"):
        tsfast.patch(model, include=[model.decomp])
    assert not tsfast.is_patched(model)


def break_operators(monkeypatch):
    monkeypatch.setattr(recognition, "_match_cache", {})
    monkeypatch.setattr(Operator, "fast_forward", lambda *args, **kwargs: torch.missing_function)


def test_an_internal_error_is_reported_with_its_cause_and_not_cached(create_edited, monkeypatch):
    module, fast_forward = create_edited("auto"), Operator.fast_forward
    break_operators(monkeypatch)
    with pytest.warns(tsfast.PatchWarning, match="internal error in tsfast .* AttributeError: .*missing_function"):
        report = tsfast.patch(module)
    assert isinstance(report.errors[""].__cause__, AttributeError)
    monkeypatch.setattr(Operator, "fast_forward", fast_forward)
    assert tsfast.patch(module).patched


def test_an_error_in_the_hosts_code_is_a_mismatch(create_edited):
    with pytest.warns(tsfast.PatchWarning, match="no probe matches it: it raised IndexError"):
        assert not tsfast.patch(create_edited("auto", "V.contiguous()", "V.transpose(0, 4)")).errors


def test_the_demo_fails_if_it_cannot_patch(monkeypatch):
    from neuralforecast.models.informer import ProbAttention

    with monkeypatch.context() as context:
        context.setattr(ProbAttention, "forward", lambda self, queries, keys, values, mask: (values, None))
        with pytest.raises(SystemExit, match="could not patch NeuralForecast's Informer"):
            demo.run_demo()
    break_operators(monkeypatch)
    with pytest.raises(Exception, match="internal error in tsfast"):
        demo.run_demo()


def test_probes_leave_another_threads_random_stream_unchanged(create_edited):
    module, samples, is_done = create_edited("layer"), [], threading.Event()

    def draw_samples():
        while not is_done.wait(0.001):
            samples.append(torch.rand(1).item())

    torch.manual_seed(5)
    thread = threading.Thread(target=draw_samples)
    thread.start()
    try:
        report = tsfast.patch(module)
    finally:
        is_done.set()
        thread.join()
    assert "" in report.patched
    torch.manual_seed(5)
    assert samples == [torch.rand(1).item() for _ in samples] != []


def negate_output(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        return -forward(*args, **kwargs)[0], None

    return wrapper


def subclass_module(module):
    class Negated(type(module)):
        def forward(self, *args):
            return -super().forward(*args)[0], None

    module.__class__ = Negated


def wrap_instance_forward(module):
    module.forward = negate_output(module.forward)


def wrap_class_forward(module):
    type(module).forward = negate_output(type(module).forward)


@pytest.mark.parametrize("change", [subclass_module, wrap_instance_forward, wrap_class_forward])
@pytest.mark.parametrize("host", ["auto", "layer"])
def test_unpatch_keeps_a_later_change(create_edited, host, change):
    stock, patched = create_module_pair(create_edited(host))
    inputs = generate_heads() if host == "auto" else [torch.randn(3, 14, 8)]
    change(patched)
    tsfast.unpatch(patched)
    assert not tsfast.is_patched(patched)
    assert "tsfast" not in repr(patched)
    outputs = []
    for module in (stock, patched):
        torch.manual_seed(1)
        outputs.append(module(*inputs)[0])
    assert torch.equal(outputs[1], -outputs[0])


def test_unpatch_keeps_a_later_parametrisation(create_edited):
    modules, inputs = create_module_pair(create_edited("table")), [torch.randn(3, 14, 8)]
    stock, patched = modules
    for module in modules:
        parametrize.register_parametrization(module, "pe", nn.Tanh())
    assert_same_call((stock, copy.deepcopy(patched)), *inputs)
    tsfast.unpatch(patched)
    assert not tsfast.is_patched(patched)
    assert_same_call(modules, *inputs)
    tsfast.patch(patched)
    assert takes_fast_path(patched, *inputs)
    tsfast.unpatch(patched)
    parametrize.remove_parametrizations(patched, "pe")
    loaded = pickle.loads(pickle.dumps(patched))
    assert type(loaded) is patched.host_class
    assert_same_call((stock, loaded), *inputs)


@pytest.mark.parametrize("has_parent", [False, True])
def test_symbolic_trace_records_the_hosts_decomposition(create_edited, has_parent):
    stock, patched = create_module_pair(create_edited("decomp"))
    traced = torch.fx.symbolic_trace(nn.Sequential(patched) if has_parent else patched)
    assert_same_call((stock, traced), torch.randn(2, 30, 3))
