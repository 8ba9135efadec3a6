"""NeuralForecast and transformers, as installed."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch

import tsfast
from tests.accuracy import assert_close
from tests.hosts.support import PACKAGED, assert_same_numbers, create_patched_copy, each_packaged, run_forecast
from tsfast.testing.examples import Sizes, build_huggingface_example, build_neuralforecast_example

SHAPES = {
    "usual": Sizes(),
    "odd lengths": Sizes(seq_len=37, label_len=9, pred_len=8),
    "long horizon": Sizes(seq_len=20, label_len=10, pred_len=17),
    "one head": Sizes(n_heads=1),
    "one sample": Sizes(batch=1),
}
each_huggingface = pytest.mark.parametrize("name", ["Informer", "Autoformer"])


@each_packaged
@pytest.mark.parametrize("sizes", SHAPES.values(), ids=SHAPES)
def test_numbers_are_the_hosts(build, sizes, each_code_path):
    assert_same_numbers(build(sizes))


@each_packaged
def test_numbers_are_the_hosts_on_each_backend(build, backend, device):
    example = build(Sizes(batch=2, seq_len=21, label_len=9, pred_len=5, d_model=8))
    inputs = {name: x.to(device) for name, x in example.inputs.items()}
    assert_same_numbers(example._replace(model=example.model.to(device), inputs=inputs), backend=backend)


@pytest.mark.parametrize("name", ["DLinear", "FEDformer"])
def test_other_users_of_decomposition(name):
    assert_same_numbers(build_neuralforecast_example(name, Sizes(n_heads=8)))


@each_packaged
def test_everything_is_recognised(build):
    report = tsfast.patch(build(Sizes()).model)
    assert not report.skipped
    assert {"prob-sparse", "auto-correlation"} & {dialect.partition("/")[0] for dialect in report.patched.values()}


@each_packaged
def test_thirty_steps_give_the_same_losses(build):
    example, losses = build(Sizes()), []
    for model in (create_patched_copy(example.model), example.model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        losses.append([])
        for step in range(30):
            optimizer.zero_grad()
            loss = (run_forecast(example, model, seed=step) - 1).square().mean()
            loss.backward()
            optimizer.step()
            losses[-1].append(loss.item())
    assert losses[1][-1] < losses[1][0]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def create_independent_samples(name, dropout):
    """4,000 copies of one window in training, where nothing is drawn or chosen for the batch as a whole."""
    every_query = {"neuralforecast-Informer": {"factor": 100}, "transformers-Informer": {"sampling_factor": 100}}
    torch.manual_seed(0)
    sizes = Sizes(batch=1, seq_len=16, label_len=8, pred_len=4, dropout=dropout)
    example = PACKAGED[name](sizes, **every_query.get(name, {}))
    for module in example.model.modules():
        if hasattr(module, "layerdrop"):
            module.layerdrop = 0.0
        if type(module).__name__ in ("BatchNorm1d", "AutoCorrelation", "AutoformerAttention"):
            module.training = False
    return example._replace(inputs={name: x.expand(4000, *x.shape[1:]) for name, x in example.inputs.items()})


def get_max_z_score(one, other):
    """The largest gap between two samples' means or variances. Chance gives more than 6 once in ten million."""
    one, other = (x.movedim(list(x.shape).index(4000), 0).double() for x in (one, other))
    pairs = (one, other), ((one - one.mean(0)).square(), (other - other.mean(0)).square())
    return max(((x.mean(0) - y.mean(0)).abs() / ((x.var(0) + y.var(0)) / 4000).sqrt()).max() for x, y in pairs)


@pytest.mark.parametrize("name", PACKAGED)
@torch.no_grad()
def test_dropout_keeps_its_distribution(name):
    example, weaker = create_independent_samples(name, 0.3), create_independent_samples(name, 0.2)
    stock = run_forecast(example, example.model)
    assert get_max_z_score(run_forecast(example, create_patched_copy(example.model), seed=2), stock) < 6
    assert get_max_z_score(run_forecast(weaker, create_patched_copy(weaker.model), seed=3), stock) > 6


def calls_into_tsfast(example, model):
    with torch.profiler.profile() as profile:
        run_forecast(example, model)
    return any(event.name.startswith("tsfast::") for event in profile.events())


@pytest.mark.as_shipped
@pytest.mark.parametrize("name", [*PACKAGED, "DLinear"])
def test_small_calls_bypass_the_ops_unless_they_break_ties(name):
    build = PACKAGED.get(name, partial(build_neuralforecast_example, name))
    small, large = build(Sizes()), build(Sizes(batch=400))
    patched = create_patched_copy(small.model)
    assert_same_numbers(small, patched, backend="auto")
    assert calls_into_tsfast(small, patched) == name.endswith("Autoformer")
    assert calls_into_tsfast(large, patched)
    with tsfast.use_backend("pytorch"):
        assert calls_into_tsfast(small, patched)


@pytest.mark.as_shipped
def test_a_small_call_still_records_its_selection():
    example = build_huggingface_example("Informer", Sizes())
    with tsfast.nn.record_selection(model := create_patched_copy(example.model).eval()) as selections:
        run_forecast(example, model)
    assert len(selections) == 4


@each_packaged
def test_autocast_gives_the_hosts_dtype(build):
    example = build(Sizes())
    model = create_patched_copy(example.model)
    with torch.autocast("cpu", torch.bfloat16):
        out, expected = run_forecast(example, model), run_forecast(example, example.model)
    out.sum().backward()
    assert out.dtype == expected.dtype
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)


@each_packaged
def test_copies_stay_patched_and_unpatch_restores(build):
    example = build(Sizes())
    model, classes = example.model, [type(module) for module in example.model.modules()]
    parameters, expected = list(model.parameters()), run_forecast(example, model)
    first = tsfast.patch(model)
    patched_classes = [type(module) for module in model.modules()]

    assert tsfast.patch(model) == first
    assert all(map(isinstance, model.modules(), classes))
    assert all(
        actual_value is expected_value
        for actual_value, expected_value in zip(model.parameters(), parameters, strict=True)
    )
    assert [type(module) for module in build(Sizes()).model.modules()] == classes
    for module_copy in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [type(module) for module in module_copy.modules()] == patched_classes != classes
        assert_close(run_forecast(example, module_copy), expected)
    tsfast.unpatch(model)
    assert [type(module) for module in model.modules()] == classes
    assert torch.equal(run_forecast(example, model), expected)


@each_packaged
def test_hooks_receive_the_stock_outputs(build):
    example, hook_outputs = build(Sizes()), []
    for model in (create_patched_copy(example.model), example.model):
        hook_outputs.append({})
        for name, module in model.named_modules():
            module.register_forward_hook(lambda _, __, out, name=name: hook_outputs[-1].update({name: out}))
        run_forecast(example, model)
    assert hook_outputs[0].keys() == hook_outputs[1].keys()
    for name, expected in hook_outputs[1].items():
        if isinstance(expected, torch.Tensor):
            assert_close(hook_outputs[0][name], expected, name)


@pytest.mark.parametrize("name", ["neuralforecast-Informer", "neuralforecast-Autoformer"])
def test_maps_are_the_hosts(name):
    stock = PACKAGED[name](Sizes()).model.encoder
    for module in stock.modules():
        module.output_attention = True
    x, maps = torch.randn(3, 37, 16), []
    for encoder in (create_patched_copy(stock), stock):
        torch.manual_seed(1)
        maps.append(encoder(x)[1])
    torch.testing.assert_close(*maps, atol=1e-4, rtol=1e-4)


@each_huggingface
def test_huggingface_returns_its_maps_states_and_cache(name):
    example, results = build_huggingface_example(name, Sizes(seq_len=20, label_len=10, pred_len=16)), []
    for model in (create_patched_copy(example.model), example.model):
        torch.manual_seed(1)
        out = model.eval().model(**example.inputs, output_attentions=True, output_hidden_states=True, use_cache=True)
        cache = next(value for value in out.values() if hasattr(value, "self_attention_cache"))
        stored = [
            layer.keys for part in (cache.self_attention_cache, cache.cross_attention_cache) for layer in part.layers
        ]
        results.append(
            [out.encoder_attentions, out.decoder_attentions, out.cross_attentions, out.decoder_hidden_states, stored]
        )
    assert all(results[1])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@each_huggingface
def test_huggingface_generates_the_same_samples(name):
    example, samples = build_huggingface_example(name, Sizes(), num_parallel_samples=4), []
    del example.inputs["future_values"]
    for model in (create_patched_copy(example.model), example.model):
        torch.manual_seed(1)
        samples.append(model.eval().generate(**example.inputs).sequences)
    assert_close(*samples)


@each_huggingface
def test_huggingface_gradient_checkpointing(name):
    example = build_huggingface_example(name, Sizes())
    example.model.gradient_checkpointing_enable()
    assert_same_numbers(example)


@each_huggingface
def test_save_pretrained_loads_without_tsfast(name, tmp_path):
    example = build_huggingface_example(name, Sizes())
    create_patched_copy(example.model).save_pretrained(tmp_path)
    loaded = type(example.model).from_pretrained(tmp_path)
    assert torch.equal(run_forecast(example, loaded.eval()), run_forecast(example, example.model.eval()))


def test_neuralforecast_fits_predicts_and_reloads(tmp_path):
    from neuralforecast import NeuralForecast
    from neuralforecast.utils import AirPassengersDF

    trainer = {
        "max_steps": 3,
        "num_lr_decays": 1,  # NeuralForecast 3.3's default gives a float step_size, which torch 2.16 rejects
        "windows_batch_size": 8,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    sizes, forecasts = replace(Sizes(), seq_len=24), []
    stock = [
        build_neuralforecast_example(name, sizes, scaler_type="standard", **trainer).model
        for name in ("Informer", "Autoformer")
    ]
    for models in (stock, [create_patched_copy(model) for model in stock]):
        forecaster = NeuralForecast(models=models, freq="ME")
        forecaster.fit(AirPassengersDF)
        forecasts.append(forecaster.predict())
    assert hasattr(forecaster.models[0].encoder.attn_layers[0], "dialect")
    forecaster.save(str(tmp_path), overwrite=True)
    forecasts.append(NeuralForecast.load(str(tmp_path)).predict())
    expected, *others = (torch.tensor(table[["Informer", "Autoformer"]].to_numpy().copy()) for table in forecasts)
    for actual in others:
        assert_close(actual, expected, tolerance=1e-3)


def test_compare_reports_and_does_not_modify_the_model():
    example = PACKAGED["neuralforecast-Autoformer"](Sizes(dropout=0.1))
    state = torch.get_rng_state()

    def step(model):
        out = example.forecast(model, example.inputs)
        out.sum().backward()
        return out

    result = tsfast.compare(example.model, step, repeats=1)
    assert 0 < result.max_difference < 1e-4
    assert 0 < result.patched_peak_bytes < result.stock_peak_bytes
    assert "pytorch" in str(result)
    assert torch.equal(state, torch.get_rng_state())
    assert not any(hasattr(module, "dialect") for module in example.model.modules())
    assert all(parameter.grad is None for parameter in example.model.parameters())
