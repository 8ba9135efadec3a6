"""Train NeuralForecast's Informer and Autoformer for a few steps, stock and patched, on a series that it ships."""

import copy
import os
import warnings
from functools import partial

import torch
from torch import Tensor, nn

from tsfast.benchmarking.compare import compare, format_comparisons
from tsfast.hosts import PatchWarning, patch
from tsfast.testing.examples import Sizes, build_neuralforecast_example

_STEP_COUNT = 3
_DEFAULT_SIZES = Sizes(batch=256, seq_len=48, pred_len=12, d_model=None, n_heads=None, d_ff=None, dropout=None)
_INTERPRETER_SIZES = Sizes(batch=2, seq_len=16, pred_len=4, d_model=8, n_heads=2, d_ff=8)


def _sample_windows(sizes: Sizes) -> Tensor:
    """[B, seq_len + pred_len, 1], drawn from the standardised log of monthly airline passengers, 1949 to 1960."""
    from neuralforecast.utils import AirPassengers

    series = torch.tensor(AirPassengers).log().float()
    windows = ((series - series.mean()) / series.std()).unfold(0, sizes.seq_len + sizes.pred_len, 1)
    return windows[torch.randint(len(windows), (sizes.batch,)), :, None]


def _run_training_step(model: nn.Module, past: Tensor, future: Tensor) -> Tensor:
    model.zero_grad()
    forecast = model({"insample_y": past, "futr_exog": None})
    nn.functional.mse_loss(forecast, future).backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    return forecast


def _require_patchable(model: nn.Module) -> None:
    """Exit unless all of `model` can be patched, since the comparison would show stock code against itself."""
    with warnings.catch_warnings(action="ignore", category=PatchWarning):
        report = patch(copy.deepcopy(model))
    if report.errors:
        raise next(iter(report.errors.values()))
    if report.skipped or not report.patched:
        raise SystemExit(f"tsfast: could not patch NeuralForecast's {type(model).__name__}\n{report}")


def run_demo() -> None:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    sizes, step_count = (_INTERPRETER_SIZES, 1) if is_interpreted else (_DEFAULT_SIZES, _STEP_COUNT)
    device = torch.device("cuda" if torch.cuda.is_available() and not is_interpreted else "cpu")
    torch.manual_seed(0)
    past, future = _sample_windows(sizes).to(device).split([sizes.seq_len, sizes.pred_len], dim=1)
    step = partial(_run_training_step, past=past, future=future)
    models = [build_neuralforecast_example(name, sizes).model.to(device) for name in ("Informer", "Autoformer")]
    for model in models:
        _require_patchable(model)
    print(f"Training steps on AirPassengers: {sizes.batch} windows, {sizes.seq_len} in, {sizes.pred_len} out.")
    if is_interpreted:
        print("The kernels run in Triton's interpreter, whose times say nothing about a GPU.")
    print(format_comparisons([compare(model, step, repeats=step_count) for model in models]))
