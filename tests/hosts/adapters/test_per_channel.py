"""Copies of Auto-Correlation that call `time_delay_agg_full`."""

import pytest
import torch
from neuralforecast.models.autoformer import AutoCorrelationLayer

from tests.hosts.copies import assert_same_call, create_module_pair, generate_heads, takes_fast_path
from tests.hosts.support import assert_same_numbers, create_patched_copy
from tsfast.testing.examples import Example

IN_TRAINING = "self.time_delay_agg_training(", "self.time_delay_agg_full("
IN_EVAL_MODE = "self.time_delay_agg_inference(", "self.time_delay_agg_full("
EDITS = {
    "both modes": (*IN_TRAINING, *IN_EVAL_MODE),
    "training": IN_TRAINING,
    "eval mode, exact inverse": (*IN_EVAL_MODE, "irfft(res, dim=-1)", "irfft(res, n=L, dim=-1)"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_layer_with_delays_for_each_channel_is_patched(create_edited, edit):
    layer = AutoCorrelationLayer(create_edited("auto", *edit), 8, 2)
    inputs = {"x": torch.randn(3, 31, 8), "source": torch.randn(3, 20, 8)}
    example = Example(layer, inputs, lambda model, inputs: model(inputs["x"], *[inputs["source"]] * 2, None)[0])
    patched = create_patched_copy(layer)
    assert patched.inner_correlation.dialect.name.startswith("auto-correlation/per-channel")
    assert takes_fast_path(patched, *[inputs["x"]] * 3, None)
    assert_same_numbers(example, patched)


def test_masks_are_ignored_and_broadcast_delays_go_to_the_host(create_edited):
    operator = create_edited("auto", *EDITS["both modes"])
    assert_same_call(create_module_pair(operator), *generate_heads()[:3], torch.ones(40, 40, dtype=torch.bool))
    layers = create_module_pair(AutoCorrelationLayer(operator, 8, 2, d_keys=1))
    assert_same_call(layers, *[torch.randn(3, 30, 8)] * 3, None)
