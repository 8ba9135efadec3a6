"""`register`, and the libraries that tsfast does not depend on. Their tests run where they are installed."""

import importlib
import importlib.util
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tsfast
from tests.hosts.copies import assert_same_call, create_module_pair, get_skip_reason, takes_fast_path
from tests.hosts.support import assert_same_numbers
from tsfast.hosts import Adapter, Dialect, ProbeCase, dialects, register
from tsfast.testing.examples import Example


@pytest.fixture(autouse=True)
def restore_registry():
    before, names = list(dialects.DIALECTS), dict(dialects.BY_NAME)
    yield
    dialects.DIALECTS[:] = before
    dialects.BY_NAME.clear()
    dialects.BY_NAME.update(names)


def import_library_module(name):
    """That module alone. The packages above it stay empty, as they would import every dependency."""
    parts = name.split(".")
    if parts[0] not in sys.modules and importlib.util.find_spec(parts[0]) is None:
        pytest.skip(f"needs {parts[0]}")
    for package in (".".join(parts[:i]) for i in range(1, len(parts))):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    try:
        return importlib.import_module(name)
    except ImportError as error:
        pytest.skip(f"{name} needs {error.name}")


def create_single_input_example(model, *shape):
    return Example(model, {"x": torch.randn(shape)}, lambda model, inputs: model(inputs["x"])[0])


class Detrend(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 3

    def forward(self, series, scale=None):
        padded = nn.functional.pad(series.mT, (self.steps // 2,) * 2, mode="replicate")
        seasonal = series - nn.functional.avg_pool1d(padded, self.steps, 1).mT
        return seasonal if scale is None else seasonal * scale


class DetrendAdapter(Adapter):
    extra_allowed_names = "avg_pool1d"

    def fast_forward(self, x):
        return tsfast.ops.series_decomp(x, self.steps)[0]

    @classmethod
    def probe_cases(cls, options):
        return [ProbeCase({"x": torch.randn(5, 9, 6)}, {"steps": steps}) for steps in (3, 7)]


def test_a_registered_dialect_is_probed_patched_and_pickled():
    register(Dialect("detrend", DetrendAdapter, "steps", operator=True))
    modules, x = create_module_pair(Detrend()), torch.randn(2, 30, 3)
    for scale in (None, 3):
        assert_same_call(modules, x, scale=scale)
    assert takes_fast_path(pickle.loads(pickle.dumps(modules[1])), x)


def test_a_registered_dialect_that_is_wrong_patches_nothing():
    class Trend(DetrendAdapter):
        def fast_forward(self, x):
            return tsfast.ops.series_decomp(x, self.steps)[1]

    register(Dialect("detrend", Trend, "steps", layer=True))
    assert "results differ" in get_skip_reason(Detrend())
    with pytest.raises(TypeError, match="adapter must be a subclass"):
        register(Dialect("detrend", Detrend, "steps"))


def test_the_manuals_dialect_for_basicts():
    (example,) = re.findall(r"```py\n(.*?)```", (Path(__file__).parents[3] / "docs/hosts.md").read_text("utf-8"), re.S)
    exec(example, {"__name__": "manual"})
    assert "auto-correlation/basicts" in dialects.BY_NAME
    module_class = import_library_module("basicts.modules.transformer.attentions.auto_correlation").AutoCorrelation
    assert_same_numbers(create_single_input_example(module_class(16, 2, factor=3), 3, 97, 16))
    assert takes_fast_path(
        create_module_pair(module_class(16, 2))[1], hidden_states=torch.randn(3, 97, 16), output_attentions=False
    )


@pytest.mark.parametrize(
    ("module", "name", "windows"),
    [
        ("basicts.modules.decomposition", "MovingAverageDecomposition", (25, 24)),
        ("darts.models.forecasting.dlinear", "_SeriesDecomp", (25, 24)),
        ("gluonts.torch.model.d_linear.module", "SeriesDecomp", (25,)),
        ("pytorch_forecasting.layers._decomposition._series_decomp", "SeriesDecomposition", (25, 24)),
        ("tsai.models.PatchTST", "SeriesDecomposition", (25, 24)),
    ],
)
def test_decompositions(module, name, windows):
    for window in windows:
        modules, x = create_module_pair(getattr(import_library_module(module), name)(window)), torch.randn(2, 60, 40)
        assert_same_call(modules, x)
        assert modules[1].fast_forward(x) is not None


@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
def test_pypots(name):
    attention = import_library_module("pypots.nn.modules.transformer.attention")
    layers = import_library_module(f"pypots.nn.modules.{name.lower()}.layers")
    if name == "Informer":
        inner = attention.MultiHeadAttention(layers.ProbAttention(False, 3), 16, 2, 8, 8)
        layer = layers.InformerEncoderLayer(inner, 16, dropout=0.0)
    else:
        layer = layers.AutoformerEncoderLayer(layers.AutoCorrelation(3), 16, 2, 24, dropout=0.0)
    assert_same_numbers(create_single_input_example(layer, 3, 49, 16))
    assert_same_call(create_module_pair(layer), torch.randn(3, 49, 16))  # with the map


@pytest.mark.parametrize("causal", [False, True])
def test_flow_forecast(causal):
    attention = import_library_module("flood_forecast.transformer_xl.attn")
    layer = attention.AttentionLayer(attention.ProbAttention(causal, 3), 16, 2)
    inputs = {"x": torch.randn(3, 49, 16)}
    assert_same_numbers(Example(layer, inputs, lambda model, inputs: model(*[inputs["x"]] * 3, None)))
