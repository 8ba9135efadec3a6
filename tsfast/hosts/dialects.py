"""Every variant of a module that `patch` knows. If several match, the first is used."""

from functools import partial

from tsfast.hosts.adapter import Adapter, Dialect
from tsfast.hosts.adapters import decomposition, huggingface_attention, huggingface_layers
from tsfast.hosts.adapters import research_layers as layers
from tsfast.hosts.adapters import research_operators as operators
from tsfast.hosts.adapters import research_stacks as stacks
from tsfast.hosts.adapters import research_wrappers as wrappers

_BOTH_VALUES = (False, True)
_SCRAMBLED_HEADS = "scrambled heads: the output is [B,H,L,D] and is then read as [B,L,H*D]"
_SHORT_INVERSE = "short inverse FFT: at odd L the spectrum is read as one of L-1 points"
_SPARSE_LIMITS = "any mask; L=1, S<3"
_SQUEEZE_LIMITS = f"H=1 with B>1, where the host mixes samples; {_SPARSE_LIMITS}"
_DELAY_LIMITS = "any mask; a factor that gives no delay, or as many as there are steps"
_PER_CHANNEL_LIMITS = f"values of another width than the queries; {_DELAY_LIMITS}"
_PER_CHANNEL_MODES = {"per_channel_modes": ("both", "eval", "training")}

_create_operator = partial(Dialect, operator=True)
_create_layer = partial(Dialect, layer=True)
_create_research_layer = partial(_create_layer, choices={"returns_tensor": _BOTH_VALUES})

_OPERATORS = (
    _create_operator(
        "prob-sparse/de-stationary",
        operators.DestationaryProbAttention,
        "factor",
        choices={"head_major": (True, False), "squeezes": _BOTH_VALUES},
        host_calls=_SQUEEZE_LIMITS,
    ),
    _create_operator(
        "prob-sparse",
        operators.ProbAttention,
        "factor",
        choices={"log1p": _BOTH_VALUES, "squeezes": _BOTH_VALUES},
        host_calls=_SPARSE_LIMITS,
    ),
    _create_operator(
        "prob-sparse/head-major",
        operators.ProbAttention,
        "factor",
        {"head_major": True},
        {"log1p": _BOTH_VALUES, "squeezes": _BOTH_VALUES},
        quirks=(_SCRAMBLED_HEADS,),
        host_calls=_SQUEEZE_LIMITS,
    ),
    _create_operator(
        "prob-sparse/flow-forecast",
        operators.FlowProbAttention,
        "factor",
        quirks=("the inputs are read as [B,H,L,E], the two counts are swapped, and lazy rows get sums",),
        host_calls=f"H=1; {_SPARSE_LIMITS}",
    ),
    _create_operator(
        "auto-correlation/de-stationary",
        operators.DestationaryAutoCorrelation,
        "factor",
        quirks=(_SHORT_INVERSE,),
        host_calls=_DELAY_LIMITS,
    ),
    _create_operator("auto-correlation", operators.AutoCorrelation, "factor", host_calls=_DELAY_LIMITS),
    _create_operator(
        "auto-correlation/short-inverse",
        operators.AutoCorrelation,
        "factor",
        {"short_inverse": True},
        quirks=(_SHORT_INVERSE,),
        host_calls=_DELAY_LIMITS,
    ),
    _create_operator(
        "auto-correlation/per-channel",
        operators.ChannelAutoCorrelation,
        "factor",
        choices=_PER_CHANNEL_MODES,
        host_calls=_PER_CHANNEL_LIMITS,
    ),
    _create_operator(
        "auto-correlation/per-channel-short-inverse",
        operators.ChannelAutoCorrelation,
        "factor",
        {"short_inverse": True},
        _PER_CHANNEL_MODES,
        quirks=(_SHORT_INVERSE,),
        host_calls=_PER_CHANNEL_LIMITS,
    ),
    Dialect("dense-attention/de-stationary", operators.DestationaryFullAttention, "dropout"),
    Dialect("dense-attention", operators.FullAttention, "dropout", host_calls="any mask"),
)

_PROJECTIONS = "query_projection key_projection value_projection out_projection n_heads"
_create_attention_layer = partial(_create_research_layer, adapter=wrappers.AttentionLayer)
_create_correlation_layer = partial(
    _create_research_layer, adapter=wrappers.AutoCorrelationLayer, attributes=f"inner_correlation {_PROJECTIONS}"
)
_WRAPPERS = (
    _create_attention_layer(
        "attention-layer/mix",
        attributes=f"inner_attention {_PROJECTIONS} mix",
        quirks=("scrambled heads where `mix` is set",),
    ),
    _create_attention_layer(
        "attention-layer",
        attributes=f"inner_attention {_PROJECTIONS}",
        choices={"mix": _BOTH_VALUES, "returns_tensor": _BOTH_VALUES},
    ),
    _create_attention_layer(
        "attention-layer/neuralforecast", attributes=f"inner_attention {_PROJECTIONS}", renamed={"n_heads": "n_head"}
    ),
    _create_attention_layer(
        "attention-layer/pypots",
        attributes=f"inner_attention {_PROJECTIONS} d_k d_v",
        options={"mix": True},
        renamed={
            "inner_attention": "attention_operator",
            "query_projection": "w_qs",
            "key_projection": "w_ks",
            "value_projection": "w_vs",
            "out_projection": "fc",
        },
        quirks=("scrambled heads",),
    ),
    _create_correlation_layer("correlation-layer"),
    _create_correlation_layer("correlation-layer/neuralforecast", renamed={"n_heads": "n_head"}),
)

_LAYOUTS = {"axes": ("BLC", "BCL"), "pads_more_at_end": _BOTH_VALUES}
_DECOMPOSITIONS = (
    _create_operator(
        "moving-average/even",
        decomposition.EvenMovingAverage,
        "",
        quirks=("an even window reaches half its width back",),
    ),
    _create_operator("moving-average", decomposition.MovingAverage, "", choices=_LAYOUTS),
    _create_operator("moving-average/flat", decomposition.MovingAverage, "", {"axes": "BL"}),
    _create_operator("decomposition/gated", decomposition.GatedDecomposition, "moving_avg layer"),
    _create_operator("decomposition/neuralforecast", decomposition.Decomposition, "MovingAvg"),
    _create_operator("decomposition", decomposition.Decomposition, ""),
    _create_operator("decomposition/huggingface", decomposition.PooledDecomposition, "", choices=_LAYOUTS),
)

_FEED_FORWARD = "conv1 conv2 dropout activation"
_ENCODER, _DECODER = f"attention {_FEED_FORWARD}", f"self_attention cross_attention {_FEED_FORWARD}"
_EMBEDDINGS = "value_embedding position_embedding temporal_embedding dropout"
_PYPOTS_NAMES = {f"decomp{i}": f"series_decomp{i}" for i in (1, 2, 3)}
_create_autoformer_encoder = partial(
    _create_research_layer, adapter=layers.AutoformerEncoderLayer, attributes=f"{_ENCODER} decomp1 decomp2"
)
_create_autoformer_decoder = partial(
    _create_research_layer,
    adapter=layers.AutoformerDecoderLayer,
    attributes=f"{_DECODER} decomp1 decomp2 decomp3 projection",
)
_LAYERS = (
    Dialect("seasonal-norm", layers.SeasonalNorm, "layernorm"),
    Dialect("seasonal-norm/pypots", layers.SeasonalNorm, "layernorm", renamed={"layernorm": "layer_norm"}),
    _create_layer("distilling", layers.DistillingLayer, "downConv norm activation maxPool"),
    Dialect("value-embedding", layers.ValueEmbedding, "tokenConv"),
    Dialect("position-embedding", layers.PositionTable, "pe", choices={"detaches_table": _BOTH_VALUES}),
    Dialect(
        "embedding",
        layers.SeriesEmbedding,
        _EMBEDDINGS,
        {"positions": True},
        {"position_kind": ("any", "table", "constant table")},
    ),
    Dialect("embedding/no-position", layers.SeriesEmbedding, _EMBEDDINGS, {"positions": False}),
    _create_research_layer("informer-encoder-layer", layers.InformerEncoderLayer, f"{_ENCODER} norm1 norm2"),
    _create_research_layer("informer-decoder-layer", layers.InformerDecoderLayer, f"{_DECODER} norm1 norm2 norm3"),
    _create_autoformer_encoder("autoformer-encoder-layer"),
    _create_autoformer_encoder("autoformer-encoder-layer/pypots", renamed=_PYPOTS_NAMES),
    _create_autoformer_decoder("autoformer-decoder-layer"),
    _create_autoformer_decoder("autoformer-decoder-layer/pypots", renamed=_PYPOTS_NAMES),
    Dialect("encoder-stack", stacks.Encoder, "attn_layers conv_layers norm", choices={"returns_tensor": _BOTH_VALUES}),
    Dialect("decoder-stack/projection", stacks.Decoder, "layers norm projection"),
    Dialect("decoder-stack", stacks.Decoder, "layers norm"),
)

_HF_ATTENTION = "q_proj k_proj v_proj out_proj embed_dim num_heads head_dim layer_idx scaling dropout is_decoder"
_HF_ENCODER = "self_attn self_attn_layer_norm fc1 fc2 final_layer_norm dropout activation_dropout activation_fn"
_HF_DECODER = f"{_HF_ENCODER} encoder_attn encoder_attn_layer_norm"
_create_hf_operator = partial(_create_operator, choices={"maps_on_request": _BOTH_VALUES})
_create_hf_layer = partial(_create_layer, choices={"returns_tuple": _BOTH_VALUES})
_HUGGING_FACE = (
    _create_hf_operator(
        "prob-sparse/huggingface",
        huggingface_attention.ProbAttention,
        f"{_HF_ATTENTION} factor",
        quirks=("one key sample, as long as the series, for all queries", "counts use ln(1+L)"),
        host_calls="cross-attention",
    ),
    _create_hf_operator(
        "auto-correlation/huggingface",
        huggingface_attention.AutoCorrelation,
        f"{_HF_ATTENTION} autocorrelation_factor",
        quirks=(
            "mixing of samples: head h of sample b takes the weights of sample (b*H + h) mod B",
            "with L > S only the first L-S query steps count",
        ),
        host_calls=_DELAY_LIMITS,
    ),
    Dialect("dense-attention/huggingface", huggingface_attention.DenseAttention, f"{_HF_ATTENTION} config"),
    _create_hf_layer(
        "autoformer-decoder-layer/huggingface",
        huggingface_layers.AutoformerDecoderLayer,
        f"{_HF_DECODER} decomp1 decomp2 decomp3 trend_projection",
    ),
    _create_hf_layer(
        "autoformer-encoder-layer/huggingface",
        huggingface_layers.AutoformerEncoderLayer,
        f"{_HF_ENCODER} decomp1 decomp2",
    ),
    _create_hf_layer("informer-decoder-layer/huggingface", huggingface_layers.InformerDecoderLayer, _HF_DECODER),
    _create_hf_layer("informer-encoder-layer/huggingface", huggingface_layers.InformerEncoderLayer, _HF_ENCODER),
)

DIALECTS = [*_HUGGING_FACE, *_OPERATORS, *_WRAPPERS, *_DECOMPOSITIONS, *_LAYERS]
BY_NAME = {dialect.name: dialect for dialect in DIALECTS}


def register(dialect: Dialect) -> None:
    """Make `patch` try `dialect`, before all others. It replaces a dialect of the same name."""
    if not isinstance(dialect, Dialect):
        raise TypeError(f"dialect must be a tsfast.hosts.Dialect, got {type(dialect).__name__}")
    if not (isinstance(dialect.adapter, type) and issubclass(dialect.adapter, Adapter)):
        raise TypeError(f"the dialect's adapter must be a subclass of tsfast.hosts.Adapter, got {dialect.adapter!r}")
    DIALECTS[:] = [dialect, *(known for known in DIALECTS if known.name != dialect.name)]
    BY_NAME[dialect.name] = dialect
