"""The stacks' own arguments. tests/test_golden.py compares the models built on them with the authors' code."""

import pytest
import torch
from torch import nn

from tests.accuracy import assert_close
from tsfast import nn as ts


def create_dense_attention(mask_flag=True):
    return ts.AttentionLayer(ts.FullAttention(mask_flag, output_attention=True), 8, 2)


def create_informer_decoder():
    layers = [ts.InformerDecoderLayer(create_dense_attention(), create_dense_attention(False), 8) for _ in range(2)]
    return ts.InformerDecoder(layers, nn.LayerNorm(8)).eval()


def test_encoder_passes_its_mask_to_every_layer():
    encoder = ts.Encoder(ts.InformerEncoderLayer(create_dense_attention(), 8) for _ in range(2)).eval()
    _, attention_maps = encoder(torch.randn(1, 5, 8), ~torch.eye(5, dtype=torch.bool))
    assert_close(torch.stack(attention_maps), torch.eye(5).expand(2, 1, 2, 5, 5))


def test_output_length_gives_the_final_steps_of_the_full_result():
    decoder, (x, cross) = create_informer_decoder(), torch.randn(2, 2, 9, 8)
    assert_close(decoder(x, cross, output_length=4), decoder(x, cross)[:, -4:])


def test_autoformer_decoder_adds_its_layers_trends_to_the_given_one():
    correlations = [ts.AutoCorrelationLayer(ts.AutoCorrelation(), 8, 2) for _ in range(2)]
    layer = ts.AutoformerDecoderLayer(*correlations, 8, 3, moving_avg=5).eval()
    (x, cross), trend = torch.randn(2, 2, 9, 8), torch.randn(2, 9, 3)
    decoder, (seasonal, layer_trend) = ts.AutoformerDecoder([layer]), layer(x, cross)
    torch.testing.assert_close(decoder(x, cross), (seasonal, layer_trend))
    torch.testing.assert_close(decoder(x, cross, trend=trend), (seasonal, trend + layer_trend))


def test_errors_name_the_argument():
    x = torch.zeros(1, 5, 8)
    with pytest.raises(ValueError, match=r"conv_layers must have one module fewer than attn_layers \(1\), got 1"):
        ts.Encoder([nn.Identity()], [nn.Identity()])
    with pytest.raises(ValueError, match="output_length must be above 0"):
        create_informer_decoder()(x, x, output_length=0)
    with pytest.raises(ValueError, match="output_length and lengths cannot be combined"):
        create_informer_decoder()(x, x, lengths=torch.tensor([3]), output_length=2)
