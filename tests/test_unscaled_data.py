"""Patched models are as accurate as the stock ones at any level of the data. tests/ops/test_all_ops.py has the ops."""

import copy
import logging

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tsfast
from tests.accuracy import (
    assert_as_accurate,
    assert_close,
    generate_series,
    get_level_exponents,
    get_parameter_gradients,
)
from tsfast.ops import Delays
from tsfast.testing.examples import Sizes, build_huggingface_example, build_neuralforecast_example

SIZES = Sizes(batch=2, seq_len=24, label_len=12, pred_len=6, d_model=16, n_heads=2, d_ff=16)
HUGGINGFACE_OPTIONS = {
    "scaling": False,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_layerdrop": 0,
    "decoder_layerdrop": 0,
}
MODELS = {
    "neuralforecast-Informer": lambda: build_neuralforecast_example("Informer", SIZES),
    "neuralforecast-Autoformer": lambda: build_neuralforecast_example("Autoformer", SIZES, encoder_layers=1),
    "transformers-Informer": lambda: build_huggingface_example("Informer", SIZES, distil=False, **HUGGINGFACE_OPTIONS),
    "transformers-Autoformer": lambda: build_huggingface_example("Autoformer", SIZES, **HUGGINGFACE_OPTIONS),
}
each_fast_backend = pytest.mark.parametrize("backend", ["pytorch", "triton"], indirect=True)


class ForcedSelection(TorchFunctionMode):
    """Makes the host's calls of `topk` return `selections`, in order, so that near-ties cannot change its result.

    `regrets` gets the amount by which each selection's worst score falls short of the host's own worst, relative to
    the largest score.
    """

    def __init__(self, selections):
        super().__init__()
        self.selections, self.regrets = list(selections), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.float and args[0].dtype == torch.float64:  # Hugging Face's Autoformer downcasts
            return args[0]
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores, selection = args[0], self.selections.pop(0)
        indices = selection.delays[0] if isinstance(selection, Delays) else selection  # training shares the delays
        indices = indices.reshape(result.indices.shape)
        values = scores.gather(-1, indices)
        self.regrets.append(((result.values.amin(-1) - values.amin(-1)).max() / scores.abs().max()).item())
        return type(result)((values, indices))


def run_training_step(example, model, inputs):
    dtype = next(model.parameters()).dtype
    model.zero_grad()
    torch.manual_seed(1)
    output = example.forecast(model, {name: x.to(dtype) for name, x in inputs.items()})
    output.backward(torch.randn(output.shape).to(output))
    return {"output": output}, get_parameter_gradients(model)


def assert_as_accurate_as_stock(example, inputs, context):
    stock = example.model
    patched, exact_model = copy.deepcopy(stock), copy.deepcopy(stock).double()
    assert not tsfast.patch(patched).skipped
    with tsfast.nn.record_selection(patched) as selections:
        actual = run_training_step(example, patched, inputs)
    results = []
    for model in (stock, exact_model):
        with ForcedSelection(selections.values()) as mode:
            results.append(run_training_step(example, model, inputs))
        assert selections
        assert not mode.selections
    assert max(mode.regrets) < 1e-4, context
    for tensors in zip(actual, *results, strict=True):
        assert_as_accurate(*tensors, context)


@each_fast_backend
@pytest.mark.parametrize("create_example", MODELS.values(), ids=MODELS)
def test_patched_models_are_as_accurate_as_stock_at_any_level(backend, device, create_example):
    example = create_example()
    example.model.to(device).train()
    for exponent in get_level_exponents(backend, device):
        torch.manual_seed(exponent + 6)
        inputs = {
            name: (generate_series(x.shape, 10.0**exponent) if name.endswith(("_y", "_values")) else x).to(device)
            for name, x in example.inputs.items()
        }
        assert_as_accurate_as_stock(example, inputs, f"at level 1e{exponent},")


def fit_and_predict(name, table, freq, device, *, is_patched, **options):
    """The training losses and the forecast of `NeuralForecast`, with its default identity scaler."""
    from neuralforecast import NeuralForecast, models

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    trainer_options = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    # With the default `num_lr_decays`, NeuralForecast 3.3 gives torch 2.16's scheduler a float `step_size`.
    model = getattr(models, name)(
        dropout=0.0, num_lr_decays=1, accelerator=device.type, devices=1, **trainer_options, **options
    )
    forecaster = NeuralForecast([model], freq)
    if is_patched:
        tsfast.patch(forecaster)
    forecaster.fit(table)
    assert tsfast.is_patched(forecaster.models[0]) == is_patched
    losses = [loss for _, loss in forecaster.models[0].train_trajectories]
    return torch.tensor(losses), torch.tensor(forecaster.predict()[name].to_numpy())


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
def test_neuralforecast_trains_on_raw_passenger_counts_as_stock_does(device, name):
    from neuralforecast.utils import AirPassengersDF

    table = AirPassengersDF.assign(y=1000 * AirPassengersDF["y"])  # it counts thousands of passengers
    options = {"h": 6, "input_size": 16, "hidden_size": 16, "conv_hidden_size": 16, "n_head": 1, "encoder_layers": 1}
    options |= {"max_steps": 2, "windows_batch_size": 2, "learning_rate": 1e-2}
    actual, expected = (
        fit_and_predict(name, table, "ME", device, is_patched=is_patched, **options) for is_patched in (True, False)
    )
    assert len(actual[0]) == 2
    assert_close(actual[0], expected[0], "losses")
    assert_close(actual[1], expected[1], "forecast", tolerance=1e-3)
