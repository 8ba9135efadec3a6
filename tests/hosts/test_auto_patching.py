"""`enable`, `tsfast run`, and NeuralForecast's forecasters and searches."""

import copy
import pickle
import sys
import warnings

import pytest
import torch
import transformers
from neuralforecast import NeuralForecast
from neuralforecast.auto import AutoInformer, AutoMLP
from neuralforecast.utils import AirPassengersDF
from torch import nn

import tsfast
from tests.accuracy import assert_close
from tests.hosts.support import create_patched_copy, each_packaged, load_checkout_example, run_forecast
from tsfast.cli.main import main
from tsfast.testing.examples import Sizes, build_huggingface_example, build_neuralforecast_example

TRAINER = {
    "max_steps": 1,
    "num_lr_decays": 1,  # NeuralForecast 3.3's default gives a float step_size, which torch 2.16 rejects
    "val_check_steps": 1,
    "windows_batch_size": 4,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}
TRIAL = {"input_size": 12, "hidden_size": 8, "n_head": 2, "conv_hidden_size": 8, **TRAINER}


def list_dialects(model):
    return [getattr(module, "dialect", type(module)) for module in model.modules()]


@each_packaged
def test_a_model_built_while_enabled_is_fully_patched_with_the_same_weights(build):
    stock = build(Sizes())
    state = torch.get_rng_state()
    torch.manual_seed(0)
    with tsfast.enable(), warnings.catch_warnings(action="error", category=tsfast.PatchWarning):
        example = build(Sizes())
    assert torch.equal(torch.get_rng_state(), state)
    assert list_dialects(example.model) == list_dialects(create_patched_copy(stock.model))
    assert_close(run_forecast(example, example.model), run_forecast(stock, stock.model))
    assert not tsfast.is_patched(build(Sizes()).model)


def test_loaded_models_are_patched_and_copies_stay_as_they_are(tmp_path):
    model = build_huggingface_example("Informer", Sizes()).model
    model.save_pretrained(tmp_path)
    with tsfast.enable():
        loaded = [type(model).from_pretrained(tmp_path), pickle.loads(pickle.dumps(model))]
        assert not tsfast.is_patched(copy.deepcopy(model))
    assert [list_dialects(module_copy) for module_copy in loaded] == [list_dialects(create_patched_copy(model))] * 2


def test_unrelated_models_give_no_warning_and_are_patched_as_by_patch():
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 9}
    config = transformers.BartConfig(encoder_attention_heads=2, decoder_attention_heads=2, **sizes)
    with tsfast.enable(), warnings.catch_warnings(action="error", category=tsfast.PatchWarning):
        actual = transformers.BartModel(config)
        others = [nn.Transformer(8, 2, 1, 1, 8, batch_first=True), AutoMLP(h=2)]
    assert not any(map(tsfast.is_patched, others))
    with warnings.catch_warnings(action="ignore", category=tsfast.PatchWarning):
        tsfast.patch(expected := transformers.BartModel(config))
    assert list_dialects(actual) == list_dialects(expected)


@pytest.mark.parametrize(
    "name", ["VanillaTransformer", "Nonstationary_Transformer", "Transformer", "iTransformer", "PatchTST"]
)
def test_models_without_a_sparse_operator_are_patched_as_by_patch(name):
    def build_model():
        if name == "VanillaTransformer":
            return build_neuralforecast_example(name, Sizes()).model
        return load_checkout_example("Time-Series-Library", name, Sizes(), p_hidden_dims=[8], p_hidden_layers=1).model

    with tsfast.enable():
        actual = build_model()
    tsfast.patch(expected := build_model())
    assert tsfast.is_patched(actual)
    assert [getattr(module, "dialect", None) for module in actual.modules()] == [
        getattr(module, "dialect", None) for module in expected.modules()
    ]


def test_enable_nests_and_disable_frees_its_monitoring_tool():
    tsfast.enable()
    try:
        with tsfast.enable():
            pass
        model = build_neuralforecast_example("DLinear", Sizes()).model
    finally:
        tsfast.disable()
    assert tsfast.is_patched(model)
    assert "tsfast='moving-average/flat'" in repr(model.decomp)
    assert "tsfast" not in map(sys.monitoring.get_tool, range(6))


def test_an_operator_without_a_parent_is_patched_or_reported(create_edited):
    with tsfast.enable():
        assert tsfast.is_patched(create_edited("auto"))
        with pytest.warns(tsfast.PatchWarning, match="skipped AutoCorrelation: it uses `clamp`"):
            assert not tsfast.is_patched(create_edited("auto", "V.contiguous()", "V.clamp(-9, 9)"))


def test_a_module_is_recognised_after_its_outermost_constructor(create_edited):
    class Reconfigured(type(create_edited("average"))):
        def __init__(self):
            super().__init__(5, 1)
            self.kernel_size, self.avg = 7, nn.AvgPool1d(7, 1)

    with tsfast.enable():
        module = Reconfigured()
    assert module.window == 7
    assert module.check_guards()


def test_a_forecaster_stays_patched_through_a_fresh_fit(tmp_path):
    model = build_neuralforecast_example("Autoformer", Sizes(seq_len=12), **TRAINER).model
    forecaster = NeuralForecast(models=[model], freq="ME")
    assert not tsfast.patch(forecaster).skipped
    forecaster.fit(AirPassengersDF, use_init_models=True)
    assert tsfast.is_patched(forecaster.models[0])
    assert not tsfast.is_patched(model)
    forecaster.save(str(tmp_path), overwrite=True)
    with tsfast.enable():
        assert tsfast.is_patched(NeuralForecast.load(str(tmp_path)))
    tsfast.unpatch(forecaster)
    assert not tsfast.is_patched(forecaster)


def test_every_trial_of_a_search_is_patched(monkeypatch):
    search, fitted = AutoInformer(h=4, config=lambda trial: TRIAL, backend="optuna", num_samples=2), []
    module_class, fit = search.cls_model, search.cls_model.fit
    monkeypatch.setattr(
        module_class, "fit", lambda model, *args, **kwargs: fitted.append(model) or fit(model, *args, **kwargs)
    )
    assert tsfast.patch(search).patched
    NeuralForecast(models=[search], freq="ME").fit(AirPassengersDF)
    assert [*map(tsfast.is_patched, fitted)] == [True] * 3
    tsfast.unpatch(search)
    assert search.cls_model is module_class


def test_what_rays_workers_receive_builds_patched_models():
    from ray import cloudpickle

    with tsfast.enable():
        search = AutoInformer(h=4, config=TRIAL)
    assert tsfast.is_patched(pickle.loads(cloudpickle.dumps(search.cls_model))(h=4, **TRIAL))


SCRIPT = """
import sys, torch, beside
assert __name__ == "__main__" and sys.argv[1:] == ["--help", "--", "two words"]
model = torch.nn.Sequential(beside.Smooth(), beside.AutoCorrelation())
print(type(model[0]).__module__)
model[0](torch.ones(1, 5, 2))
raise ValueError("from the script")
"""
BESIDE = """
import torch
class Smooth(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel_size = 3
    def forward(self, x):
        return torch.nn.functional.avg_pool1d(torch.cat([x[:, :1], x, x[:, -1:]], 1).mT, self.kernel_size, 1).mT
class AutoCorrelation(torch.nn.Module):
    pass
"""


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]], ids=["file", "module"])
def test_run_gives_a_script_its_arguments_import_path_and_errors(tmp_path, monkeypatch, capsys, target):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text(BESIDE)
    monkeypatch.chdir(tmp_path)
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    with pytest.raises(ValueError, match="from the script"), pytest.warns(tsfast.PatchWarning):
        main(["run", *target, "--help", "--", "two words"])
    del sys.modules["beside"]
    output = capsys.readouterr()
    assert output.out == "tsfast.hosts.adapter\n"
    assert output.err.startswith("tsfast: patched 1 module(s): 1 moving-average; backend: pytorch; ")
    assert "CUDA graphs replayed" in output.err
    assert output.err.endswith("; skipped 1 AutoCorrelation (its host is not supported)\n")


@pytest.mark.parametrize(
    ("target", "message"),
    [(["missing.py"], "missing.py is not a file"), (["-m", "missing"], "no module named missing")],
)
def test_run_names_a_missing_script(target, message, capsys, monkeypatch):
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    with pytest.raises(SystemExit):
        main(["run", *target])
    assert message in capsys.readouterr().err
