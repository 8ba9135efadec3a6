"""Edited copies, made at run time from the source of the installed NeuralForecast and transformers."""

import ast
import copy
import inspect

import pytest
import torch
from neuralforecast.common import _modules as common
from neuralforecast.models import autoformer, informer
from transformers import InformerConfig
from transformers.models.informer import modeling_informer as hf

import tsfast
from tests.hosts.support import load_source

HEADER = f"""
import math, os
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from {hf.__name__} import {", ".join(name for name in vars(hf) if name[0] != "_")}
VERBOSE, LIMIT, SEEN = False, 512, []
"""


def create_attention():
    return common.AttentionLayer(informer.ProbAttention(False), 8, 2)


def create_hf_config():
    return InformerConfig(prediction_length=4, d_model=8, encoder_ffn_dim=8, attn_implementation="eager")


# For each name, the classes to copy and how to build the last of them.
HOSTS = {
    "prob": ([informer.ProbMask, informer.ProbAttention], lambda module_class: module_class(factor=3)),
    "auto": ([autoformer.AutoCorrelation], lambda module_class: module_class(factor=3)),
    "average": ([common.MovingAvg], lambda module_class: module_class(5, 1)),
    "decomp": ([common.MovingAvg, common.SeriesDecomp], lambda module_class: module_class(5)),
    "wrapper": ([common.AttentionLayer], lambda module_class: module_class(informer.ProbAttention(False), 8, 2)),
    "layer": ([common.TransEncoderLayer], lambda module_class: module_class(create_attention(), 8, dropout=0.0)),
    "decoder": (
        [common.TransDecoderLayer],
        lambda module_class: module_class(create_attention(), create_attention(), 8, dropout=0.0),
    ),
    "table": ([common.PositionalEmbedding], lambda module_class: module_class(8, 50)),
    "embedding": (
        [common.TokenEmbedding, common.PositionalEmbedding, common.DataEmbedding],
        lambda module_class: module_class(8, 0, 8, dropout=0.0),
    ),
    "hf prob": ([hf.InformerProbSparseAttention], lambda module_class: module_class(8, 2, layer_idx=0)),
    "hf dense": (
        [hf.InformerAttention],
        lambda module_class: module_class(8, 2, config=create_hf_config(), layer_idx=0),
    ),
    "hf layer": ([hf.InformerEncoderLayer], lambda module_class: module_class(create_hf_config())),
}


def create_edited_module(directory, monkeypatch, host, *edits):
    classes, construct = HOSTS[host]
    source = ast.unparse(ast.parse("".join(map(inspect.getsource, classes))))  # normalises the formatting
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    name = [node.name for node in ast.parse(source).body if isinstance(node, ast.ClassDef)][-1]
    return construct(getattr(load_source(HEADER + source, directory, monkeypatch), name))


def get_skip_reason(module, name="", **options):
    with pytest.warns(tsfast.PatchWarning, match="skipped"):
        report = tsfast.patch(module, **options)
    assert name not in report.patched
    assert report.skipped[name] in str(report)
    return report.skipped[name]


def create_module_pair(stock, **options):
    patched = copy.deepcopy(stock)
    assert "" in tsfast.patch(patched, **options).patched
    return stock, patched


def generate_heads(length=40):
    return [*torch.randn(3, 3, length, 2, 4) / 2, None]


def assert_same_call(modules, *args, **kwargs):
    results = []
    for module in modules:
        torch.manual_seed(1)
        results.append(module(*args, **kwargs))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    return results[0]


def takes_fast_path(module, *args, **kwargs):
    return module.check_guards() and module.try_fast_forward(args, kwargs) is not None
