"""The hosts' own training loops replay graphs after `patch` alone, and give the eager results."""

import copy
from dataclasses import replace

import pandas as pd
import pytest
import torch

import tsfast
from tests.cuda_graphs.support import count_replays
from tests.hosts.support import load_checkout_example
from tsfast.cuda_graphs import get_process_summary
from tsfast.testing.examples import (
    Example,
    Sizes,
    build_huggingface_example,
    build_neuralforecast_example,
    generate_research_inputs,
)

each_architecture = pytest.mark.parametrize("architecture", ["Informer", "Autoformer"])


@pytest.fixture
def sizes(device):
    """On a CPU, key samples and dropout share one generator, so their order would differ under replay."""
    return Sizes(seq_len=24, label_len=12, pred_len=6, dropout=0.1 if device.type == "cuda" else 0.0)


def patch(model):
    """Probes compare tsfast with the host, whose side of it must not depend on the test's backend."""
    with tsfast.use_backend("auto"):
        tsfast.patch(model)


def assert_replay_changes_nothing(run_loop, min_replay_count, tolerance=0.0):
    """`run_loop()` returns its results."""
    results = []
    for is_replayed in (False, True):
        torch.manual_seed(0)
        replay_count = get_process_summary().replay_count
        with tsfast.use_cuda_graphs(is_replayed):
            results.append(run_loop())
    assert get_process_summary().replay_count - replay_count >= min_replay_count, get_process_summary()
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)


def create_own_model(architecture, sizes):
    lengths = (sizes.seq_len, sizes.label_len, sizes.pred_len)
    model = getattr(tsfast.models, architecture)(3, 3, 3, *lengths, d_model=16, d_ff=24, dropout=sizes.dropout)
    return Example(model, generate_research_inputs(sizes, 3), lambda model, inputs: model(*inputs.values()))


EXAMPLES = {
    "tsfast": create_own_model,
    "neuralforecast": build_neuralforecast_example,
    "authors": lambda name, sizes: load_checkout_example("Informer2020" if name == "Informer" else name, name, sizes),
}


@each_architecture
@pytest.mark.parametrize("host", EXAMPLES)
def test_the_whole_model_is_one_unit(host, architecture, sizes, device):
    example = EXAMPLES[host](architecture, sizes)
    if host != "tsfast":
        patch(example.model)
    inputs = {name: x.to(device) for name, x in example.inputs.items()}

    def train_and_evaluate():
        models.append(model := copy.deepcopy(example.model).to(device))
        optimizer, forecasts = torch.optim.Adam(model.parameters()), []
        for _ in range(4):
            optimizer.zero_grad()
            example.forecast(model.train(), inputs).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                forecasts.append(example.forecast(model.eval(), inputs))
        return forecasts, model.state_dict()

    models = []
    assert_replay_changes_nothing(train_and_evaluate, 4)
    assert tsfast.get_replay_report(models[-1]).replayed == {"": 4}


@each_architecture
def test_neuralforecast_fit_predict_and_cross_validation(architecture, sizes, device):
    from neuralforecast import NeuralForecast
    from neuralforecast.utils import AirPassengersDF

    options = {"max_steps": 6, "val_check_steps": 2, "windows_batch_size": 8, "inference_windows_batch_size": 2}
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_lr_decays": 1}
    model = build_neuralforecast_example(architecture, sizes, accelerator=device.type, devices=1, **options).model
    patch(model)

    def fit_and_predict():
        forecaster = NeuralForecast(models=[model], freq="ME")
        forecaster.fit(AirPassengersDF, val_size=12)
        tables = [forecaster.predict(), forecaster.cross_validation(AirPassengersDF, n_windows=8)]
        return torch.tensor(pd.concat(tables)[architecture].to_list())

    assert_replay_changes_nothing(fit_and_predict, 8)


@each_architecture
def test_hugging_face_training_and_generation(architecture, sizes, device):
    example = build_huggingface_example(architecture, replace(sizes, pred_len=3), num_parallel_samples=2)
    patch(example.model)
    inputs = {name: x.to(device) for name, x in example.inputs.items()}
    past_inputs = {name: x for name, x in inputs.items() if name != "future_values"}

    def train_and_generate():
        models.append(model := copy.deepcopy(example.model).to(device).train())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(6):
            optimizer.zero_grad()
            model(**inputs).loss.backward()
            optimizer.step()
        return [model.eval().generate(**past_inputs).sequences for _ in range(3)], model.state_dict()

    models = []
    # Each decoder layer sums its own gradients of the encoder's output first, which changes the rounding.
    assert_replay_changes_nothing(train_and_generate, 8, tolerance=1e-5)
    replayed_names = tsfast.get_replay_report(models[-1]).replayed
    assert {"model.encoder.layers.0", "model.decoder.layers.0"} <= replayed_names.keys()


def test_unpatch_restores_the_classes_and_ends_replay(sizes, device):
    example = build_neuralforecast_example("Autoformer", sizes)
    model, inputs = example.model.to(device), {name: x.to(device) for name, x in example.inputs.items()}
    expected = [(type(module), set(vars(module))) for module in model.modules()]
    patch(model)
    for _ in range(3):
        example.forecast(model, inputs)
    assert count_replays(model) == 1
    tsfast.unpatch(model)
    assert [(type(module), set(vars(module))) for module in model.modules()] == expected


def test_recording_a_selection_sees_every_call(sizes, device):
    example = create_own_model("Autoformer", sizes)
    model, inputs = example.model.to(device).eval(), {name: x.to(device) for name, x in example.inputs.items()}
    for _ in range(3):
        example.forecast(model, inputs)
    with tsfast.nn.record_selection(model) as selections:
        example.forecast(model, inputs)
    assert count_replays(model) == 1
    assert len(selections) == 4
