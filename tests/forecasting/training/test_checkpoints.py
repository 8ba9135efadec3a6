from pathlib import Path

import pytest
import torch

from tests.forecasting.samples import make_waves, train_tiny_model
from tsfast.forecasting import InputError, Run, evaluate, train

GOLDEN = Path(__file__).parents[2] / "golden"
UNRECORDED = ("seq_len", "label_len", "pred_len", "n_heads", "factor", "moving_avg", "activation")


@pytest.fixture(scope="module")
def run():
    return train_tiny_model(make_waves(), model="informer", target="load")


@pytest.mark.parametrize(
    "name", ["autoformer_eval", "informer_train", "informer_eval_fixed_embedding", "informer_stack_train"]
)
def test_upstream_checkpoint_is_imported_exactly(tmp_path, name):
    recorded = torch.load(GOLDEN / f"{name}.pt", weights_only=True)
    weights, arguments = recorded["state_dict"], recorded["init"]
    torch.save({f"module.{key}": value for key, value in weights.items()}, tmp_path / "checkpoint.pth")
    table = make_waves(400).iloc[:, [0] * arguments["enc_in"]].set_axis(range(arguments["enc_in"]), axis=1)
    given = {key: arguments[key] for key in UNRECORDED if key in arguments}
    imported = train(table, init=tmp_path / "checkpoint.pth", epochs=0, device="cpu", **given)
    assert type(imported.model).__name__ == recorded["module"]
    torch.testing.assert_close(imported.model.state_dict(), weights, rtol=0, atol=0)


def test_assumed_settings_are_reported(run, tmp_path, caplog):
    torch.save(run.model.state_dict(), tmp_path / "checkpoint.pth")
    options = {"init": tmp_path / "checkpoint.pth", "epochs": 0, "target": "load", "seq_len": 16, "pred_len": 4}
    assert (
        train(make_waves(), n_heads=2, device="cpu", **options)
        .forecast(make_waves())
        .equals(run.forecast(make_waves()))
    )
    assert "--factor 5" in caplog.text
    assert "--n-heads" not in caplog.text


def test_run_keeps_its_columns_and_scaler(run):
    other = (make_waves() + 3)[["load", "price", "wind"]].assign(more=1.0)
    assert train(other, init=run, epochs=0, device="cpu").forecast(other).equals(run.forecast(other))


def test_rows_that_any_ancestor_learned_are_never_scored(run, tmp_path):
    """`run` has learned rows 0 to 95."""
    table = make_waves(240)
    child = train_tiny_model(table[:70], init=run, out=tmp_path)
    assert (child.metrics["windows"], child.metrics["mse"]) == (0, None)
    grandchild = train_tiny_model(table[:110], init=tmp_path)
    assert grandchild.metrics["windows"] == 110 - 96 - 4 + 1
    for descendant in (Run.load(tmp_path), grandchild):
        assert descendant.learned_until == str(table.index[95])
        assert evaluate(descendant, table).starts[0] == 96


def test_rows_between_learned_ranges_are_scored(run):
    earlier = make_waves().shift(-1000, "h")
    child = train_tiny_model(earlier, init=run)
    assert child.learned_until == run.learned_until
    assert child.metrics["windows"] == len(evaluate(child, earlier).starts) == run.metrics["windows"]


def test_more_training_is_kept_only_if_it_helps(run):
    before = run.forecast(make_waves())
    better, worse = (train_tiny_model(make_waves(), init=run, learning_rate=rate) for rate in (1e-3, 1e30))
    assert better.metrics["best_epoch"] == 1
    assert better.metrics["history"][0]["validation_loss"] < run.metrics["history"][0]["validation_loss"]
    assert worse.forecast(make_waves()).equals(before)
    assert run.forecast(make_waves()).equals(before)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_waves(), {"d_model": 16}, r"does not fit.*\[8, 3, 3\] there and \[16, 3, 3\] here"),
        (make_waves(), {"target": "wind"}, "forecasts 'load'"),
        (make_waves().drop(columns="wind"), {}, "'wind' is missing"),
        (make_waves(freq="D"), {}, "should be 1 hour"),
    ],
)
def test_incompatible_init_is_rejected(run, table, options, message):
    with pytest.raises(InputError, match=message):
        train_tiny_model(table, init=run, **options)


def test_only_tensors_are_loaded(run, tmp_path):
    torch.save(run.model, tmp_path / "pickled.pth")
    (tmp_path / "text.pth").write_text("date,x")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="may hold only tensors"):
            train_tiny_model(make_waves(), init=path)
