"""Recorded runs of zhouhaoyi/Informer2020 (29f2a73) and thuml/Autoformer (51c7d41), in fp32 on a CPU."""

from pathlib import Path

import pytest
import torch

import tsfast
from tests.accuracy import assert_close, assert_gradients_close, get_parameter_gradients

RECORDINGS = sorted((Path(__file__).parent / "golden").glob("*.pt"))
INNER_OPERATORS = {"AttentionLayer": tsfast.nn.ProbAttention, "AutoCorrelationLayer": tsfast.nn.AutoCorrelation}


def create_module(name, options):
    if name in INNER_OPERATORS:
        return getattr(tsfast.nn, name)(INNER_OPERATORS[name](**options.pop("inner")), **options)
    if name.startswith("Informer"):
        options["eval_seed"] = None
    return getattr(tsfast.models if "former" in name else tsfast.nn, name)(**options)


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_matches_the_authors_code(path, device):
    case = torch.load(path, weights_only=True, map_location=device)
    module = create_module(case["module"], case["init"]).to(device).train(case["training"])
    module.load_state_dict(case["state_dict"])
    inputs = [x.requires_grad_(f"input{i}" in case["grads"]) for i, x in enumerate(case["inputs"])]

    torch.manual_seed(case["seed"])
    outputs = module(*inputs, None)[:1] if len(inputs) == 3 else module(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, case["grad_outputs"])

    for actual, expected in zip(outputs, case["outputs"], strict=True):
        assert_close(actual, expected)
    gradients = {f"input{i}": x.grad for i, x in enumerate(inputs) if x.requires_grad}
    assert_gradients_close(gradients | get_parameter_gradients(module), case["grads"])
