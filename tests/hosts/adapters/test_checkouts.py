"""The research code bases. These run when TSFAST_HOSTS names a directory of checkouts, under their GitHub names."""

import importlib

import pytest
import torch

import tsfast
from tests.accuracy import assert_close
from tests.hosts.support import (
    assert_same_numbers,
    create_patched_copy,
    get_checkout,
    load_checkout_example,
    run_forecast,
)
from tsfast.testing.examples import Sizes, use_checkout

FORKS = ["Time-Series-Library", "TimeXer", "FEDformer", "LTSF-Linear", "PatchTST/PatchTST_supervised"]
MODELS = [
    ("Informer2020", "Informer", {}),
    ("Informer2020", "Informer", {"attn": "full", "embed": "fixed", "mix": False}),
    ("Informer2020", "InformerStack", {"e_layers": [3, 2, 1]}),
    ("Autoformer", "Autoformer", {}),
    *[(fork, name, {}) for fork in FORKS for name in ("Informer", "Autoformer")],
    *[(fork, "DLinear", {}) for fork in FORKS if fork != "FEDformer"],
    ("Time-Series-Library", "FEDformer", {}),
    ("Time-Series-Library", "Nonstationary_Transformer", {"p_hidden_dims": [8], "p_hidden_layers": 1}),
    ("FEDformer", "Autoformer", {"moving_avg": [24]}),
    ("FEDformer", "Autoformer", {"moving_avg": [12, 24]}),
    ("FEDformer", "FEDformer", {"moving_avg": 24}),
    ("LTSF-Linear/FEDformer", "FEDformer", {"moving_avg": [24]}),
]
SHAPES = {"even": Sizes(n_heads=8), "odd": Sizes(seq_len=37, label_len=18, pred_len=27, n_heads=8)}


@pytest.mark.parametrize("sizes", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(("directory", "name", "options"), MODELS, ids=lambda value: str(value or ""))
def test_numbers_are_the_hosts(directory, name, options, sizes, each_code_path):
    assert_same_numbers(load_checkout_example(directory, name, sizes, **options))


def test_one_head_goes_to_the_hosts_own_forward():
    assert_same_numbers(load_checkout_example("Time-Series-Library", "Informer", Sizes(n_heads=1)))


def test_the_plain_multi_window_form():
    with use_checkout(get_checkout("Time-Series-Library")):
        stock = importlib.import_module("layers.Autoformer_EncDec").series_decomp_multi([5, 13])
    x, patched = torch.randn(2, 30, 3), create_patched_copy(stock)
    assert {"series_decomp.0", "series_decomp.1"} <= tsfast.patch(patched).patched.keys()
    torch.testing.assert_close(patched(x), stock(x))


@pytest.mark.parametrize(("directory", "name"), [("Informer2020", "Informer"), ("Autoformer", "Autoformer")])
@pytest.mark.parametrize("embed", ["timeF", "learned"])
def test_our_models_start_from_the_authors_weights_and_load_theirs(directory, name, embed):
    example = load_checkout_example(directory, name, Sizes(), embed=embed)
    torch.manual_seed(0)
    options = {"eval_seed": None} if name == "Informer" else {}
    actual_value = getattr(tsfast.models, name)(
        7, 7, 7, 48, 24, 12, d_model=16, n_heads=2, d_ff=24, dropout=0.0, embed=embed, **options
    )
    torch.testing.assert_close(actual_value.state_dict(), example.model.state_dict())
    actual_value.load_state_dict(example.model.state_dict())
    assert_close(run_forecast(example, actual_value), run_forecast(example, example.model))
