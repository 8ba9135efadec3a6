"""Models assembled from `tsfast.nn` give each sample of a padded batch the result that it would get alone."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tsfast
from tests.accuracy import assert_close, assert_gradients_close, get_parameter_gradients
from tsfast import nn as ts
from tsfast.ops.validation import get_padding_mask

D_MODEL, CHANNELS = 8, 3


def pad_samples(samples, length, value=torch.nan):
    return torch.stack([nn.functional.pad(x, (0, 0, 0, length - len(x)), value=value) for x in samples])


def create_batch(lengths, length, channels, device="cpu"):
    """A leaf [B,length,channels] with NaN in its padding, and its lengths."""
    x = pad_samples([torch.randn(count, channels) for count in lengths], length)
    return x.to(device).requires_grad_(), torch.tensor(lengths, device=device)


class PaddedInformer(nn.Module):
    def __init__(self):
        super().__init__()

        def create_attention(operator):
            return ts.AttentionLayer(operator, D_MODEL, 2)

        def create_sparse_attention(causal):
            return create_attention(ts.ProbAttention(causal, 2, measure="exact"))

        encoder_layers = [ts.InformerEncoderLayer(create_sparse_attention(False), D_MODEL, 8, 0.0) for _ in range(2)]
        cross_attention = create_attention(ts.FullAttention(False, attention_dropout=0.0))
        decoder_layer = ts.InformerDecoderLayer(create_sparse_attention(True), cross_attention, D_MODEL, 8, 0.0)
        self.embedding = ts.SeriesEmbedding(CHANNELS, D_MODEL, embed=None, dropout=0.0)
        self.encoder = ts.Encoder(encoder_layers, [ts.DistillingLayer(D_MODEL)], nn.LayerNorm(D_MODEL))
        self.decoder = ts.InformerDecoder([decoder_layer], nn.LayerNorm(D_MODEL))

    def train(self, mode=True):
        """Batch statistics mix the samples, so the batch norm keeps its running ones."""
        super().train(mode).encoder.conv_layers.eval()
        return self

    def forward(self, past, future, past_lengths=None, lengths=None):
        memory, _ = self.encoder(self.embedding(past, lengths=past_lengths), lengths=past_lengths)
        key_lengths = None if past_lengths is None else self.encoder.get_output_lengths(past_lengths)
        return self.decoder(self.embedding(future, lengths=lengths), memory, lengths=lengths, key_lengths=key_lengths)


class PaddedAutoformer(nn.Module):
    def __init__(self):
        super().__init__()

        def create_correlation():
            return ts.AutoCorrelationLayer(ts.AutoCorrelation(factor=1), D_MODEL, 2)

        encoder_layer = ts.AutoformerEncoderLayer(create_correlation(), D_MODEL, 8, 5, 0.0)
        decoder_layer = ts.AutoformerDecoderLayer(
            create_correlation(), create_correlation(), D_MODEL, CHANNELS, 8, 5, 0.0
        )
        self.embedding = ts.SeriesEmbedding(CHANNELS, D_MODEL, embed=None, dropout=0.0, positions=False)
        self.encoder = ts.Encoder([encoder_layer], norm_layer=ts.SeasonalNorm(D_MODEL))
        self.decoder = ts.AutoformerDecoder([decoder_layer], ts.SeasonalNorm(D_MODEL), nn.Linear(D_MODEL, CHANNELS))

    def forward(self, past, future, past_lengths=None, lengths=None):
        memory, _ = self.encoder(self.embedding(past, lengths=past_lengths), lengths=past_lengths)
        x = self.embedding(future, lengths=lengths)
        seasonal, trend = self.decoder(x, memory, trend=future, lengths=lengths, key_lengths=past_lengths)
        return seasonal + trend


each_model = pytest.mark.parametrize("model_class", [PaddedInformer, PaddedAutoformer])


def assert_matches_single_samples(model, past_lengths, lengths, device="cpu", run=None):
    """Outputs and all gradients of a padded batch, against each sample alone in float64 on the reference backend."""
    expected_model = copy.deepcopy(model).double()
    past, past_length_tensor = create_batch(past_lengths or [23] * len(lengths), 23, CHANNELS, device)
    future, length_tensor = create_batch(lengths or [18] * len(past_lengths), 18, CHANNELS, device)
    model.to(device).zero_grad()
    output = (model if run is None else run)(
        past, future, past_lengths and past_length_tensor, lengths and length_tensor
    )
    is_padding = get_padding_mask(length_tensor, 18).unsqueeze(2)
    grad_output = torch.randn_like(output).masked_fill(is_padding, torch.nan)
    output.backward(grad_output)

    leaves = [x.detach().cpu().double().requires_grad_() for x in (past, future)]
    expected_model.zero_grad()
    with tsfast.use_backend("reference"):
        outputs = [
            expected_model(leaves[0][None, index, :past_length], leaves[1][None, index, :length])[0]
            for index, (past_length, length) in enumerate(zip(past_length_tensor, length_tensor, strict=True))
        ]
        expected = pad_samples(outputs, 18, value=0)
        expected.backward(grad_output.cpu().double())
    assert_close(output, expected)
    assert_gradients_close(
        get_parameter_gradients(model) | {"past": past.grad, "future": future.grad},
        get_parameter_gradients(expected_model) | {"past": leaves[0].grad, "future": leaves[1].grad},
    )
    assert not output.masked_select(is_padding).any()
    assert not future.grad.masked_select(is_padding).any()
    assert not past.grad[get_padding_mask(past_length_tensor, 23)].any()


@each_model
def test_each_sample_trains_as_it_would_alone(device, model_class):
    assert_matches_single_samples(model_class().train(), [23, 9, 14], [7, 18, 12], device)


@each_model
@pytest.mark.parametrize(("past_lengths", "lengths"), [([1, 2, 3], [3, 1, 2]), ([20, 5], None), (None, [4, 17])])
def test_short_samples_and_one_sided_padding(model_class, past_lengths, lengths):
    assert_matches_single_samples(model_class().eval(), past_lengths, lengths)


@each_model
def test_hooked_children_are_called_and_give_the_same_results(model_class):
    model, called = model_class().eval(), set()
    for child in model.modules():
        child.register_forward_hook(lambda child, *_: called.add(child))
    assert_matches_single_samples(model, [23, 9], [7, 18])
    assert {child for child in model.modules() if list(child.parameters(recurse=False))} <= called


@each_model
def test_one_compiled_graph_serves_all_lengths(model_class):
    torch.compiler.reset()
    model = model_class().train()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_matches_single_samples(model, [23, 9], [7, 18], run=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_single_samples(model, [5, 16], [11, 2], run=compiled)


@each_model
def test_lengths_are_never_read_on_the_host(model_class):
    model = nn.Module.train(model_class()).to("meta")
    (past, past_lengths), (future, lengths) = (create_batch([5, 3], length, CHANNELS, "meta") for length in (9, 6))
    model(past, future, past_lengths, lengths).sum().backward()
    assert past.grad.shape == past.shape


@each_model
@pytest.mark.parametrize("with_lengths", [False, True])
def test_empty_batch_gives_empty_output_and_zero_gradients(device, model_class, with_lengths):
    model = nn.Module.train(model_class()).to(device)
    past, future = (torch.zeros(0, length, CHANNELS, device=device) for length in (9, 6))
    lengths = torch.zeros(0, dtype=torch.int64, device=device) if with_lengths else None
    output = model(past, future, lengths, lengths)
    output.sum().backward()
    assert output.shape[:2] == (0, 6)
    assert not any(grad.any() for grad in get_parameter_gradients(model).values())
    assert all(buffer.isfinite().all() for buffer in model.buffers())


def distill_samples(layer, samples):
    """The children's own results for each sample, with batch statistics over all samples' steps."""
    convolved = [layer.downConv(x.T) for x in samples]
    normalized = layer.norm(torch.cat(convolved, dim=1)[None]).split([len(x) for x in samples], dim=2)
    return [layer.maxPool(layer.activation(x))[0].T for x in normalized]


def assert_distilling_matches_children(layer, lengths, device="cpu"):
    for parameter in layer.norm.parameters():
        nn.init.normal_(parameter)
    expected_layer = copy.deepcopy(layer).double()
    x, length_tensor = create_batch(lengths, 11, 4, device)
    leaf = x.detach().cpu().double().requires_grad_()
    output = layer.to(device)(x, lengths=length_tensor)
    samples = distill_samples(expected_layer, [row[:length] for row, length in zip(leaf, lengths, strict=True)])
    expected, grad_output = pad_samples(samples, 6, value=0), torch.randn(output.shape)
    output.backward(grad_output.to(device))
    expected.backward(grad_output.double())
    assert layer.get_output_lengths(length_tensor).tolist() == [len(sample) for sample in samples]
    assert_close(output, expected)
    assert_gradients_close(
        get_parameter_gradients(layer) | {"x": x.grad}, get_parameter_gradients(expected_layer) | {"x": leaf.grad}
    )
    torch.testing.assert_close(layer.cpu().state_dict(), expected_layer.float().state_dict())


def test_distilling_takes_batch_statistics_over_valid_steps(device):
    assert_distilling_matches_children(ts.DistillingLayer(4), [11, 1, 6, 7], device)


@given(
    lengths=st.lists(st.integers(1, 11), min_size=1, max_size=3),
    training=st.booleans(),
    norm_options=st.sampled_from([{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]),
    activation=st.sampled_from([nn.ELU(), nn.Tanhshrink(), nn.GELU()]),
)
def test_distilling_matches_its_children_for_any_lengths(lengths, training, norm_options, activation):
    layer = ts.DistillingLayer(4)
    layer.norm, layer.activation = nn.BatchNorm1d(4, **norm_options), activation
    assert_distilling_matches_children(layer.train(training), [*lengths, 8])


@pytest.mark.parametrize("embed", ["timeF", "fixed", "learned"])
def test_embedding_ignores_padded_time_features(device, embed):
    embedding = ts.SeriesEmbedding(CHANNELS, D_MODEL, embed, dropout=0.0).to(device)
    x, lengths = create_batch([9, 4], 9, CHANNELS, device)
    time_features = pad_samples([torch.randint(7, (length, 4)).float() for length in (9, 4)], 9).to(device)
    output = embedding(x, time_features, lengths=lengths)
    output.sum().backward()
    assert_close(output[1], pad_samples(embedding(x[1:, :4], time_features[1:, :4]), 9, value=0)[0])
    assert all(grad.isfinite().all() for grad in get_parameter_gradients(embedding).values())


def create_distilling_layer(**children):
    layer = ts.DistillingLayer(4)
    for name, child in children.items():
        setattr(layer, name, child)
    return layer


@pytest.mark.parametrize(
    ("children", "lengths", "message"),
    [
        ({}, [5, 3], r"lengths must be an integer tensor of shape \[B\], got list"),
        ({}, torch.tensor([5.0, 3.0]), "lengths must have an integer dtype"),
        ({}, torch.tensor([5]), r"lengths must have shape \[B=2\]"),
        ({}, torch.tensor([5, 0]), r"lengths must lie in \[1, 5\], got 0 to 5"),
        ({}, torch.tensor([6, 2]), r"lengths must lie in \[1, 5\], got 2 to 6"),
        ({}, torch.tensor([5, 3], device="meta"), "lengths must be on the same device"),
        ({"maxPool": nn.MaxPool1d(2)}, torch.tensor([5, 3]), "lengths requires maxPool to be"),
        ({"downConv": nn.Conv1d(4, 4, 3, padding=1)}, torch.tensor([5, 3]), "lengths requires a Conv1d with circular"),
    ],
)
def test_errors_name_the_cause(children, lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_distilling_layer(**children)(torch.zeros(2, 5, 4), lengths=lengths)
