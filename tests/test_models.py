import re

import pytest
import torch

from tests.accuracy import assert_close
from tsfast.models import Autoformer, Informer, InformerStack
from tsfast.testing.examples import Sizes, build_neuralforecast_example

SMALL_SIZES = {"d_model": 8, "n_heads": 2, "d_ff": 8}
# Biases that a softmax or a subtracted mean removes in the papers' models too.
CANCELLING_BIASES = dict.fromkeys(
    [Informer, InformerStack], r"(key_projection|downConv|attn_layers.[01].norm2)\.bias"
) | {Autoformer: r"((query|key)_projection|layernorm)\.bias"}
each_model = pytest.mark.parametrize("model_class", [Informer, InformerStack, Autoformer])


def create_inputs(seq_len=32, decoder_length=24, batch=2, feature_count=4):
    return [torch.rand(batch, steps, width) for steps in (seq_len, decoder_length) for width in (3, feature_count)]


@each_model
def test_forecasts_repeat_in_eval_mode(model_class):
    model, batch = model_class(3, 3, 3, 32, 16, 8, factor=1, **SMALL_SIZES).eval(), create_inputs()
    state = torch.get_rng_state()
    assert torch.equal(model(*batch), model(*batch))
    assert torch.equal(state, torch.get_rng_state())
    assert_close(model(*(x[:1] for x in batch)), model(*batch)[:1])


@each_model
def test_more_than_five_thousand_steps(model_class):
    forecast = model_class(3, 3, 3, 5003, 16, 8, **SMALL_SIZES)(*create_inputs(5003, batch=1))
    assert forecast.shape == (1, 8, 3)
    assert forecast.isfinite().all()


def test_positions_continue_past_the_stored_table():
    positions = Informer(3, 3, 3, **SMALL_SIZES).enc_embedding.position_embedding(torch.empty(1, 6000, 3))
    assert_close(positions[0, :, 0], torch.arange(6000.0).sin())


@each_model
@pytest.mark.parametrize(
    ("embed", "freq", "feature_count"), [("learned", "t", 5), ("fixed", "h", 4), ("timeF", "w", 2), (None, "h", 0)]
)
def test_every_parameter_learns(model_class, embed, freq, feature_count):
    model = model_class(3, 3, 3, 32, 16, 8, embed=embed, freq=freq, **SMALL_SIZES)
    forecast = model.double()(*(x.double() if x.numel() else None for x in create_inputs(feature_count=feature_count)))
    forecast.backward(torch.randn_like(forecast))
    max_gradients = {name: weight.grad.abs().max() for name, weight in model.named_parameters() if weight.requires_grad}
    unused = [name for name, maximum in max_gradients.items() if maximum < 1e-12]
    assert [name for name in unused if not re.search(CANCELLING_BIASES[model_class], name)] == []


@each_model
def test_a_decoder_may_start_with_no_known_steps(model_class):
    forecast = model_class(3, 3, 3, 32, 0, 8, **SMALL_SIZES)(*create_inputs(decoder_length=8))
    assert forecast.shape == (2, 8, 3)
    assert forecast.isfinite().all()


def test_sparse_attention_over_all_queries_is_dense_attention():
    sparse = Informer(3, 3, 3, 32, 16, 8, factor=100, measure="exact", **SMALL_SIZES).eval()
    full, batch = Informer(3, 3, 3, 32, 16, 8, attn="full", **SMALL_SIZES).eval(), create_inputs()
    full.load_state_dict(sparse.state_dict())
    assert_close(sparse(*batch), full(*batch))


def test_autoformer_returns_its_components_and_delays_with_an_even_window():
    model, batch = Autoformer(3, 3, 3, 32, 16, 8, moving_avg=24, **SMALL_SIZES).eval(), create_inputs()
    assert torch.equal(sum(model.components(*batch)), model(*batch))
    assert {name: (delays.delays.shape, delays.length) for name, delays in model.delays(*batch).items()} == {
        "encoder.attn_layers.0.attention": ((2, 10), 32),
        "encoder.attn_layers.1.attention": ((2, 10), 32),
        "decoder.layers.0.self_attention": ((2, 9), 24),
        "decoder.layers.0.cross_attention": ((2, 9), 24),
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Autoformer(3, 3, 1), r"c_out must equal enc_in \(3\)"),
        (lambda: Informer(3, 3, 3, seq_len=24), r"label_len must be between 0 and seq_len \(24\)"),
        (lambda: Informer(3, 3, 3, attn="sparse"), "attn must be prob or full"),
        (lambda: Informer(3, 3, 3, activation="tanh"), "activation must be one of relu, gelu"),
        (lambda: InformerStack(3, 3, 3, e_layers=2), "e_layers must list the depth of each encoder"),
        (lambda: Informer(5, 3, 3, 32, 16, 8, **SMALL_SIZES)(*create_inputs()), r"x_enc must have shape \[B, L, C=5\]"),
        (
            lambda: Informer(3, 3, 3, 32, 16, 8, **SMALL_SIZES)(*create_inputs(feature_count=3)),
            "x_mark must have 4 time features",
        ),
        (
            lambda: Autoformer(3, 3, 3, 32, 16, 8, **SMALL_SIZES)(create_inputs()[0], None, None, None),
            "x_mark_enc must be a tensor",
        ),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("attn", ["prob", "full"])
@pytest.mark.parametrize(
    ("model_class", "lengths"), [(Informer, [32, 16]), (InformerStack, [[32, 16, 8], [16, 8], [8]])]
)
def test_informer_gives_its_maps(model_class, lengths, attn):
    without_maps, with_maps = (
        model_class(3, 3, 3, 32, 16, 8, attn=attn, output_attention=on, **SMALL_SIZES).eval() for on in (False, True)
    )
    with_maps.load_state_dict(without_maps.state_dict())
    forecast, maps = with_maps(*(batch := create_inputs()))
    assert_close(forecast, without_maps(*batch))
    assert torch.utils._pytree.tree_map(lambda x: x.shape[2], maps) == lengths
    for attention in torch.utils._pytree.tree_leaves(maps):
        assert_close(attention.sum(3), torch.ones(attention.shape[:3]))


@pytest.mark.parametrize("strict", [False, True])
def test_the_checkpoint_of_a_port_is_rejected_by_name(strict):
    pytest.importorskip("neuralforecast")
    port = build_neuralforecast_example("Informer", Sizes(d_model=8, d_ff=8)).model
    with pytest.raises(RuntimeError, match=r"Time-Series-Library.*tsfast\.patch"):
        Informer(1, 1, 1, embed=None, **SMALL_SIZES).load_state_dict(port.state_dict(), strict)
