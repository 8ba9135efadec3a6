"""Store pickles and exported programs of the importable tsfast: `python create_fixtures.py OUTPUT_DIRECTORY`.

Run it on the oldest supported PyTorch, since PyTorch does not load the exported programs of later versions.
`results.pt` maps each file's stem to {name: (args, expected output)}.
"""

import functools
import sys
from pathlib import Path

import torch
import transformers
from neuralforecast import models as neuralforecast_models
from torch.utils._pytree import tree_leaves

import tsfast
from tsfast import ops
from tsfast.hosts.searches import Builder
from tsfast.models import Autoformer, Informer, InformerStack

LENGTH, CHANNELS = 24, 4


def create_own_modules(x):
    arguments = (CHANNELS, CHANNELS, CHANNELS, LENGTH, 8, 4)
    options = {"d_model": 4, "n_heads": 2, "d_ff": 4, "factor": 2}
    continuous, integer = torch.rand(2, LENGTH, 4) - 0.5, torch.randint(7, (2, LENGTH, 4)).float()
    models = {
        "Informer": (Informer(*arguments, **options), continuous),
        "InformerStack": (InformerStack(*arguments, e_layers=(2, 1), embed="fixed", **options), integer),
        "Autoformer": (Autoformer(*arguments, e_layers=1, moving_avg=5, **options), continuous),
    }
    cases = {name: (model, (x, time, x[:, :12], time[:, :12])) for name, (model, time) in models.items()}
    correlation = tsfast.nn.AutoCorrelationLayer(tsfast.nn.AutoCorrelation(granularity="head"), CHANNELS, 2)
    attention = tsfast.nn.AttentionLayer(tsfast.nn.ProbAttention(factor=2, eval_seed=0, fill="mean"), CHANNELS, 2)
    return cases | {
        "AutoCorrelationLayer": (correlation, (x, x, x)),
        "AttentionLayer": (attention, (x, x, x)),
        "MultiSeriesDecomp": (tsfast.nn.MultiSeriesDecomp([3, 5], gated=True), (x,)),
    }


def create_patched_modules(x):
    cases = {}
    for name in ("Informer", "Autoformer"):
        model = getattr(neuralforecast_models, name)(4, LENGTH, hidden_size=4, n_head=2, conv_hidden_size=4)
        tsfast.patch(model)
        cases[f"{name} encoder"] = model.encoder, (x,)
    cases["Autoformer decoder layer"] = model.decoder.layers[0], (x[:, :12], x)
    cases["Autoformer embedding"] = model.enc_embedding, (x[..., :1], None)
    return cases


def create_huggingface_modules(x):
    cases = {}
    for name in ("Informer", "Autoformer"):
        config = getattr(transformers, f"{name}Config")(
            prediction_length=4, context_length=LENGTH, label_length=2, d_model=4, encoder_ffn_dim=4
        )
        layer = getattr(transformers, f"{name}Model")(config).encoder.layers[0]
        tsfast.patch(layer)
        cases[f"{name} encoder layer"] = layer, (x, None)
    return cases


class AllOperators(torch.nn.Module):
    def forward(self, x):
        seasonal, trend = ops.series_decomp(x, 5)
        residual, _ = ops.residual_decomp(trend, x.sin(), 4, with_trend=False)
        q, k, v = (y.unflatten(2, (2, 2)) for y in (x, seasonal, residual))
        active = ops.select_queries(q, k, 2, measure="exact")
        bias = (x @ seasonal.mT)[:, None].detach()
        lengths = torch.arange(13, 25, 11)
        outputs = [
            ops.prob_attention(q, k, v, 2, seed=0)[0],
            ops.prob_attention(q, k, v, 2, seed=1, causal=True, head_major=True)[0],
            ops.sparse_attention(q, k, v, active, bias=bias, scale=0.3),
            ops.auto_correlation(q, k, v, 2)[0],
            ops.auto_correlation(q, k, v, 1, shared=True)[0],
            ops.lag_scores(q, k),
            ops.prob_attention(q, k, v, 2, seed=0, causal=True, fill="mean", lengths=lengths)[0],
            ops.auto_correlation(q, k, v, 2, granularity="head", lengths=lengths)[0],
            ops.residual_decomp(x, seasonal, 3, lengths=lengths, running_trend=trend)[1],
            tsfast.nn.FullAttention(False, attention_dropout=0.0)(q, k, v, lengths=lengths)[0],
        ]
        return torch.cat([output.flatten(1) for output in outputs], dim=1)


def save_modules(cases, path):
    results = {}
    for name, (module, args) in cases.items():
        for child in module.eval().modules():
            if hasattr(child, "pe"):  # the 5000 stored positions would be most of the file
                child.pe = child.pe[:, :LENGTH].clone()
        torch.manual_seed(1)
        results[name] = args, tree_leaves(module(*args))[0].detach().clone()
    torch.save({name: module for name, (module, _) in cases.items()}, path)
    return results


def save_program(x, path):
    program = torch.export.export(AllOperators(), (x,), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds absolute paths
    torch.export.save(program, path)
    longer = torch.randn(2, 61, CHANNELS)
    return {f"length {y.shape[1]}": ((y,), AllOperators()(y)) for y in (x, longer)}


def main(output_directory):
    torch.manual_seed(0)
    x = torch.randn(2, LENGTH, CHANNELS)
    output_directory.mkdir()
    results = {
        "own-modules": save_modules(create_own_modules(x), output_directory / "own-modules.pt"),
        "patched-modules": save_modules(create_patched_modules(x), output_directory / "patched-modules.pt"),
        "huggingface-modules": save_modules(create_huggingface_modules(x), output_directory / "huggingface-modules.pt"),
        "operators": save_program(x, output_directory / "operators.pt2"),
    }
    torch.save(results, output_directory / "results.pt")
    builder = Builder(neuralforecast_models.Informer, functools.partial(tsfast.patch, trust_probe=False))
    torch.save(builder, output_directory / "builder.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
