"""Each fusion in a layer, against the same layer with every child called."""

import copy

import pytest
import torch
from torch import nn

import tsfast
from tests.accuracy import assert_close, assert_gradients_close, get_parameter_gradients
from tsfast.nn import AttentionLayer, AutoCorrelation, AutoCorrelationLayer, FullAttention, ProbAttention


def create_hooked_copy(module):
    """A float64 copy with a hook on every module, which disables all fusions, and the list of calls."""
    module, calls = copy.deepcopy(module).double(), []
    for child in module.modules():
        child.register_forward_hook(lambda child, *_: calls.append(child))
    return module, calls


def compute_results(module, inputs):
    leaves = [x.to(next(module.parameters()).dtype).detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    outputs = module(*leaves)
    outputs = [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if x is not None]
    sum((x * torch.randn(x.shape)).sum() for x in outputs).backward()
    return outputs, get_parameter_gradients(module) | {f"input{i}": x.grad for i, x in enumerate(leaves)}


def assert_fusion_preserves_results(module, *inputs):
    unfused, calls = create_hooked_copy(module)
    (outputs, gradients), (expected, expected_gradients) = (
        compute_results(module, inputs),
        compute_results(unfused, inputs),
    )
    assert {child for child in unfused.modules() if list(child.parameters())} <= set(calls)
    for actual, expected_tensor in zip(outputs, expected, strict=True):
        assert_close(actual, expected_tensor)
    assert_gradients_close(gradients, expected_gradients)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("length", "keys"), [(21, 21), (21, 12), (20, 33)])
@pytest.mark.parametrize("head_dims", [{}, {"d_keys": 7, "d_values": 5}])
def test_folded_projections_preserve_results(training, length, keys, head_dims):
    layer = AutoCorrelationLayer(AutoCorrelation(factor=2, short_inverse=True), 8, 2, **head_dims).train(training)
    assert_fusion_preserves_results(layer, *(torch.randn(3, steps, 8) for steps in (length, keys, keys)))


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("head_major", [False, True])
def test_fusion_preserves_head_layouts(mix, head_major):
    layer = AttentionLayer(ProbAttention(True, 2, head_major=head_major), 8, 2, mix=mix)
    assert_fusion_preserves_results(layer, *torch.randn(3, 2, 30, 8))


@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
def test_fusion_preserves_the_results_of_models(each_code_path, name):
    model = getattr(tsfast.models, name)(3, 3, 3, 32, 16, 8, factor=2, d_model=16, n_heads=2, d_ff=24, dropout=0.0)
    inputs = [torch.randn(5, steps, width) for steps in (32, 24) for width in (3, 4)]
    unfused, _ = create_hooked_copy(model)
    (outputs, gradients), (expected, expected_gradients) = (
        compute_results(model, inputs),
        compute_results(unfused, inputs),
    )
    assert_close(outputs[0], expected[0])
    assert_gradients_close(
        *({k: v for k, v in actual.items() if v is not None} for actual in (gradients, expected_gradients))
    )


class ShiftedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize("modification", ["subclass", "parametrization", "instance forward"])
def test_an_adapted_projection_is_called(modification):
    layer, x = AutoCorrelationLayer(AutoCorrelation(), 8, 2), torch.randn(3, 20, 8)
    before = layer(x, x, x)[0]
    if modification == "subclass":
        layer.value_projection.__class__ = ShiftedLinear
    elif modification == "parametrization":
        nn.utils.parametrize.register_parametrization(layer.value_projection, "bias", nn.Softplus())
    else:
        layer.value_projection.forward = torch.tanh
    assert not torch.allclose(layer(x, x, x)[0], before)
    assert_close(
        layer(x, x, x)[0], layer.out_projection(layer.inner_correlation(*layer.project_inputs(x, x, x))[0].flatten(2))
    )


def test_a_subclass_of_an_operator_is_called():
    class ZeroAttention(ProbAttention):
        def forward(self, queries, keys, values, attn_mask):
            return 0 * values, None

    layer, x = AttentionLayer(ZeroAttention(), 8, 2), torch.randn(1, 9, 8)
    assert_close(layer(x, x, x)[0], layer.out_projection.bias.expand(1, 9, 8))


@pytest.mark.parametrize("output_attention", [False, True])
@pytest.mark.parametrize(("mask_flag", "given"), [(True, True), (True, False), (False, True)])
def test_dense_attention_reads_masks_as_the_authors_do(mask_flag, given, output_attention):
    class Mask:
        mask = torch.ones(2, 1, 7, 7, dtype=torch.bool).triu(3)

    q, k, v = torch.randn(3, 2, 7, 2, 4)
    blocked = (Mask.mask if given else torch.ones(7, 7, dtype=torch.bool).triu(1)) & mask_flag
    attention = (torch.einsum("blhe,bshe->bhls", q, k) / 2).masked_fill(blocked, -torch.inf).softmax(-1)
    out, actual = FullAttention(mask_flag, output_attention=output_attention).eval()(q, k, v, Mask if given else None)
    assert_close(out, torch.einsum("bhls,bshd->blhd", attention, v))
    assert torch.allclose(actual, attention) if output_attention else actual is None


def test_the_selection_can_be_read():
    model = nn.ModuleDict({"sparse": ProbAttention(False, 2, measure="exact"), "periodic": AutoCorrelation(factor=2)})
    x = torch.randn(2, 30, 2, 4)
    with tsfast.nn.record_selection(model) as selections:
        for operator in model.values():
            operator(x, x, x)
    model["sparse"](-x, x, x)
    assert torch.equal(selections["sparse"], tsfast.ops.select_queries(x, x, 2, measure="exact"))
    assert torch.equal(selections["periodic"].weights, tsfast.ops.top_delays(x, x, 6, shared=True).weights)


@pytest.mark.parametrize(
    ("operator", "layer"), [(ProbAttention, AttentionLayer), (AutoCorrelation, AutoCorrelationLayer)]
)
def test_a_mask_that_would_have_no_effect_is_rejected(operator, layer):
    x, padding = torch.randn(2, 9, 8), torch.zeros(2, 1, 9, 9, dtype=torch.bool)
    for module, given in ((operator(), x[:, :, None]), (layer(operator(), 8, 2), x)):
        with pytest.raises(ValueError, match="attn_mask must be None, as it would have no effect"):
            module(given, given, given, padding)


@pytest.mark.parametrize("is_encoder_layer", [False, True])
@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
def test_a_frozen_layers_input_may_change_in_place_afterwards(device, each_code_path, name, is_encoder_layer):
    sparse = AttentionLayer(ProbAttention(False, 2, measure="exact"), 8, 2)
    layer = sparse if name == "Informer" else AutoCorrelationLayer(AutoCorrelation(), 8, 2)
    layer = getattr(tsfast.nn, f"{name}EncoderLayer")(layer, 8, 8) if is_encoder_layer else layer
    layer.requires_grad_(False).eval().to(device)
    x, gradients = torch.randn(2, 33, 8, device=device, requires_grad=True), []
    for add in (torch.Tensor.add, torch.Tensor.add_):
        h = 2 * x
        gradients.append(torch.autograd.grad(add(h, layer(*[h] * (1 if is_encoder_layer else 3))[0]).square().sum(), x))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("channels", [2, 4, 8, 30])
def test_a_window_may_be_refilled_before_the_backward_pass(device, each_code_path, channels):
    embedding, gradients = tsfast.nn.SeriesEmbedding(channels, 8, None, dropout=0.0).to(device), []
    for refilled in (False, True):
        window = torch.linspace(-1, 1, 60 * channels, device=device).view(2, 30, channels)
        loss = embedding(window).square().sum()
        if refilled:
            window.zero_()
        gradients.append(torch.autograd.grad(loss, list(embedding.parameters())))
    torch.testing.assert_close(*gradients)
