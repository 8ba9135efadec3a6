"""A patched stack runs the host's loop, with tsfast's op for its final LayerNorm."""

import pytest
import torch
from torch import nn

import tsfast
from tests.accuracy import assert_close
from tsfast.testing.examples import Sizes, build_neuralforecast_example


@pytest.fixture
def example():
    example = build_neuralforecast_example("Informer", Sizes(batch=1, seq_len=12, pred_len=4), encoder_layers=1)
    example.model.eval()
    return example


def run_model(example):
    torch.manual_seed(1)
    return example.forecast(example.model, example.inputs)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_final_norms_run_as_kernels_and_keep_their_class(example, device):
    example.model.to(device)
    example.inputs["insample_y"] = example.inputs["insample_y"].to(device)
    expected, report = run_model(example), tsfast.patch(example.model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_close(run_model(example), expected)
    names = [event.name for event in profile.events()]
    assert (report.patched["encoder"], report.patched["decoder"]) == ("encoder-stack", "decoder-stack/projection")
    assert (names.count("tsfast::layer_norm"), names.count("aten::layer_norm")) == (2, 0)
    assert type(example.model.encoder.norm) is nn.LayerNorm


@pytest.mark.parametrize("change", ["hook", "replace", "remove"])
def test_a_final_norm_that_changes_after_patching_takes_effect(example, change):
    tsfast.patch(example.model)
    before, decoder = run_model(example), example.model.decoder
    if change == "hook":
        decoder.norm.register_forward_hook(lambda module, args, output: 2 * output)
    else:
        decoder.layers[0].norm3.bias.data += 1
        decoder.norm = nn.Tanh() if change == "replace" else None
    actual = run_model(example)
    tsfast.unpatch(example.model)
    assert_close(actual, run_model(example))
    assert not torch.allclose(actual, before)


def test_an_exception_in_a_stacks_own_loop_is_not_an_internal_error(example):
    class FourLayerEncoder(type(example.model.encoder)):
        def forward(self, x, attn_mask=None):
            return self.attn_layers[3](x)

    example.model.encoder.__class__ = FourLayerEncoder
    report = tsfast.patch(example.model)
    assert not report.errors
    assert "it raised IndexError" in report.skipped["encoder"]
