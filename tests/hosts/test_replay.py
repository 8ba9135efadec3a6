"""Which modules of a patched model replay CUDA graphs. Without a GPU, a CPU driver replaces CUDA."""

import copy

import pytest
import torch

import tsfast
from tests.cuda_graphs.conftest import device  # noqa: F401
from tests.hosts.support import create_patched_copy, each_packaged, run_forecast
from tsfast.testing.examples import Sizes, build_huggingface_example, build_neuralforecast_example

SIZES = Sizes(batch=2, seq_len=12, label_len=6, pred_len=4, d_model=8, d_ff=8)


def move_example(example, device):  # noqa: F811
    inputs = {name: x.to(device) for name, x in example.inputs.items()}
    for module in example.model.to(device).modules():
        if hasattr(module, "layerdrop"):
            module.layerdrop = 0.0
    return example._replace(inputs=inputs)


@each_packaged
def test_replayed_training_steps_equal_eager_ones(build, device):  # noqa: F811
    example = move_example(build(SIZES), device)
    models = replayed, _ = create_patched_copy(example.model), create_patched_copy(example.model)
    for seed in range(6):
        results = []
        for model in models:
            model.zero_grad()
            with tsfast.use_cuda_graphs(model is replayed):
                output = run_forecast(example, model, seed)
                output.sin().sum().backward()
            results.append([output, *(parameter.grad for parameter in model.parameters())])
        torch.testing.assert_close(*results)
    report = tsfast.get_replay_report(replayed)
    layer_names = [name for name, module in replayed.named_modules() if type(module).__name__.endswith("coderLayer")]
    assert all(any(name.startswith(unit) for unit in report.replayed) for name in layer_names), report


@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
@torch.no_grad()
def test_a_replayed_decoder_layer_fills_the_callers_cache(name, device):  # noqa: F811
    example = move_example(build_huggingface_example(name, SIZES), device)
    models, results = (create_patched_copy(example.model).eval(), example.model.eval()), []
    for model in (*[models[0]] * 4, models[1]):
        torch.manual_seed(1)
        outputs = model.model(**example.inputs, use_cache=True)
        cache = next(value for value in outputs.values() if hasattr(value, "self_attention_cache"))
        layers = [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
        results.append([outputs[0], cache.is_updated, [(layer.keys, layer.values) for layer in layers]])
    torch.testing.assert_close(results[-2], results[-1], atol=1e-4, rtol=1e-4)
    assert "model.decoder.layers.1" in tsfast.get_replay_report(models[0]).replayed


def test_enable_replays_the_same_modules_as_patch_and_unpatch_ends_it(device):  # noqa: F811
    example = move_example(build_neuralforecast_example("Autoformer", SIZES), device)
    with tsfast.enable():
        model = copy.deepcopy(build_neuralforecast_example("Autoformer", SIZES).model).to(device)
    assert [*map(type, model.modules())] == [*map(type, create_patched_copy(example.model).modules())]
    with torch.no_grad():
        for _ in range(3):
            run_forecast(example, model)
    assert tsfast.get_replay_report(model).replayed
    tsfast.unpatch(model)
    assert [*map(type, model.modules())] == [*map(type, example.model.modules())]
    assert not tsfast.get_replay_report(model).replayed
