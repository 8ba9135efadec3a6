"""Changes made after patching take effect, and hooks receive the host's arguments."""

import sys

import pytest
import torch
from torch import nn

import tsfast
from tests.accuracy import assert_close
from tests.hosts.copies import assert_same_call, create_module_pair, generate_heads
from tests.hosts.support import PACKAGED, create_patched_copy, run_forecast
from tsfast.testing.examples import Sizes, build_huggingface_example


def distort_result(method):
    def distort_output(x):
        return 3 * (x + 1).sin()

    def run_replacement(*args, **kwargs):
        result = method(*args, **kwargs)
        return (distort_output(result[0]), *result[1:]) if isinstance(result, tuple) else distort_output(result)

    return run_replacement


METHODS = [
    ("neuralforecast-Autoformer", "AutoCorrelation", "time_delay_agg_training"),
    *[
        ("neuralforecast-Autoformer", module_class, "forward")
        for module_class in ("AutoCorrelation", "AutoCorrelationLayer")
    ],
    *[
        ("neuralforecast-Autoformer", module_class, "forward")
        for module_class in ("MovingAvg", "SeriesDecomp", "EncoderLayer")
    ],
    ("neuralforecast-Autoformer", "TokenEmbedding", "forward"),
    *[
        ("neuralforecast-Autoformer", module_class, "forward")
        for module_class in ("Linear", "AvgPool1d", "LayerNorm", "Dropout")
    ],
    ("neuralforecast-Autoformer", "Conv1d", "_conv_forward"),
    ("neuralforecast-Informer", "ProbAttention", "_get_initial_context"),
    *[("neuralforecast-Informer", module_class, "forward") for module_class in ("BatchNorm1d", "ELU", "MaxPool1d")],
    ("transformers-Informer", "InformerProbSparseAttention", "_shape"),
    *[("transformers-Informer", module_class, "forward") for module_class in ("InformerAttention", "GELUActivation")],
    ("transformers-Autoformer", "AutoformerSeriesDecompositionLayer", "forward"),
]


@pytest.mark.parametrize("target", ["instance", "class"])
@pytest.mark.parametrize(("host", "class_name", "method"), METHODS)
def test_a_replaced_method_takes_effect(host, class_name, method, target, monkeypatch):
    example = PACKAGED[host](Sizes(), **{"init_std": 0.3} if host == "transformers-Informer" else {})
    patched, before = create_patched_copy(example.model), run_forecast(example, example.model)
    models = (example.model, patched) if target == "instance" else (example.model,)
    actual = [module for model in models for module in model.modules() if type(module).__name__ == class_name]
    for owner in actual if target == "instance" else {type(module) for module in actual}:
        monkeypatch.setattr(owner, method, distort_result(getattr(owner, method)))
    expected = run_forecast(example, example.model)
    assert not torch.allclose(expected, before, atol=1e-4)
    assert_close(run_forecast(example, patched), expected)


def test_replaced_helpers_and_reloaded_code_take_effect(create_edited, monkeypatch):
    modules, inputs = create_module_pair(create_edited("prob")), generate_heads()
    before, host_module = assert_same_call(modules, *inputs)[0], sys.modules[type(modules[0]).__module__]
    other = sys.modules[type(create_edited("prob", ".triu(1)", ".triu(9)")).__module__].ProbMask
    for owner, name, value in (
        (host_module, "ProbMask", other),
        (host_module.ProbMask, "__init__", other.__init__),
        (host_module.ProbMask.__init__, "__code__", other.__init__.__code__),
    ):
        with monkeypatch.context() as context:
            context.setattr(owner, name, value)
            assert not torch.allclose(assert_same_call(modules, *inputs)[0], before, atol=1e-3)
        assert modules[1].check_guards()


@pytest.mark.parametrize("target", ["instance", "class", "patched class"])
def test_a_compiled_module_notices_a_replacement(create_edited, target, monkeypatch):
    torch.compiler.reset()
    stock, patched = create_module_pair(create_edited("auto").eval())
    compiled, inputs = torch.compile(patched, fullgraph=True, backend="eager"), generate_heads(12)
    assert_same_call((stock, compiled), *inputs)
    owners = {"instance": (stock, patched), "class": (type(stock),), "patched class": (type(patched), type(stock))}
    for owner in owners[target]:
        monkeypatch.setattr(owner, "time_delay_agg_inference", lambda *arguments: 2 * arguments[-2], raising=False)
    torch.testing.assert_close(assert_same_call((stock, compiled), *inputs)[0], 2 * inputs[2])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("host", PACKAGED)
def test_hooks_on_attention_get_the_hosts_arguments(host, use_cache):
    example, calls = PACKAGED[host](Sizes()), []
    if host.startswith("transformers"):
        example.inputs["use_cache"] = use_cache

    def summarize_value(value):
        return value.shape if isinstance(value, torch.Tensor) else value if isinstance(value, bool) else type(value)

    def record_call(module, args, kwargs):
        calls[-1].append(
            ([*map(summarize_value, args)], [(name, summarize_value(value)) for name, value in kwargs.items()])
        )

    for model in (create_patched_copy(example.model), example.model):
        calls.append([])
        for name, module in model.named_modules():
            if name.endswith(("_attn", "attention", "correlation")):
                module.register_forward_pre_hook(record_call, with_kwargs=True)
        run_forecast(example, model.eval())
    assert calls[0] == calls[1] != []


@pytest.mark.parametrize("host", ["transformers-Informer", "neuralforecast-Informer"])
def test_a_meta_default_device_is_as_in_the_host(host):
    example, outcomes = PACKAGED[host](Sizes()), []
    for model in (create_patched_copy(example.model), example.model):
        with torch.device("meta"):
            try:
                out = run_forecast(example, model.eval())
                outcomes.append((out.shape, out.device))  # what a sample without data selects is arbitrary
            except (RuntimeError, NotImplementedError) as error:
                outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


def test_a_model_that_was_built_on_meta_is_recognised():
    with torch.device("meta"):
        assert not tsfast.patch(build_huggingface_example("Informer", Sizes()).model).skipped


def test_a_position_embedding_that_reads_values_gets_the_hosts():
    example = PACKAGED["neuralforecast-Informer"](Sizes())
    example.model.enc_embedding.position_embedding = nn.Tanh()
    assert_close(run_forecast(example, create_patched_copy(example.model)), run_forecast(example, example.model))
