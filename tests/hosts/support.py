import contextlib
import copy
import importlib.util
import os
import sys
import uuid
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

import tsfast
from tests.accuracy import assert_close, assert_gradients_close, get_parameter_gradients
from tsfast.hosts.verification.isolation import CpuOnlyMode
from tsfast.testing.examples import build_huggingface_example, build_neuralforecast_example, build_research_example


def get_checkout(name):
    directory = Path(os.environ.get("TSFAST_HOSTS", "/nonexistent"), name)
    if not directory.is_dir():
        pytest.skip(f"TSFAST_HOSTS holds no checkout of {name}")
    return directory


def load_checkout_example(directory, name, sizes, **options):
    try:
        return build_research_example(get_checkout(directory), name, sizes, **options)
    except ModuleNotFoundError as error:
        pytest.skip(f"{directory} needs {error.name}")


PACKAGED = {
    "neuralforecast-Informer": partial(build_neuralforecast_example, "Informer"),
    "neuralforecast-Autoformer": partial(build_neuralforecast_example, "Autoformer"),
    "transformers-Informer": partial(build_huggingface_example, "Informer"),
    "transformers-Autoformer": partial(build_huggingface_example, "Autoformer"),
}
each_packaged = pytest.mark.parametrize("build", PACKAGED.values(), ids=PACKAGED)


def create_patched_copy(model):
    model = copy.deepcopy(model)
    with warnings.catch_warnings(action="error", category=tsfast.PatchWarning):
        tsfast.patch(model)
    return model


def load_source(source, directory, monkeypatch):
    """Import `source` from a new file, as a new module."""
    path = directory / f"copy_{uuid.uuid4().hex}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def run_forecast(example, model, seed=1):
    torch.manual_seed(seed)
    return example.forecast(model, example.inputs)


def assert_same_numbers(example, patched=None, backend="pytorch"):
    """Outputs, gradients, buffers and the generator's state, in training and in eval mode."""
    patched = patched or create_patched_copy(example.model)
    is_on_cpu = all(x.is_cpu for x in example.inputs.values())
    for training in (True, False):
        runs = []
        for model in (patched, example.model):
            model.train(training).zero_grad()
            with CpuOnlyMode() if is_on_cpu else contextlib.nullcontext(), tsfast.use_backend(backend):
                out = run_forecast(example, model)
            state = torch.get_rng_state()
            (out * torch.randn_like(out)).sum().backward()
            runs.append((out, get_parameter_gradients(model), model.state_dict(), state))
        (out, gradients, weights, state), (expected, expected_gradients, expected_weights, expected_state) = runs
        assert out.dtype == expected.dtype
        assert_close(out, expected)
        assert_gradients_close(gradients, expected_gradients)
        torch.testing.assert_close(weights, expected_weights)
        assert torch.equal(state, expected_state)
