"""Calls that are timed once: `NeuralForecast.fit`, and the first training step of a process."""

import logging
import multiprocessing
import os
import shutil
from collections.abc import Callable

import torch

import tsfast
from bench.cases import FIT_STEP_COUNT, Case
from bench.workloads import forecasting, models
from tsfast.benchmarking.timing import Call
from tsfast.benchmarking.workload import require_finite
from tsfast.testing import stock

_SERIES_COUNT, _SERIES_LENGTH = 32, 1000
_WARMUP_STEP_COUNT = 6


def _build_fit(case: Case, variant: str, step_count: int) -> Callable[[], None]:
    """NeuralForecast's defaults, without logging. Its default `num_lr_decays` fails on torch 2.16."""
    stock.require_packages("neuralforecast")
    import neuralforecast

    for logger_name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    table = forecasting.generate_table(_SERIES_LENGTH, _SERIES_COUNT).rename_axis("ds").reset_index()
    series = table.melt("ds", var_name="unique_id", value_name="y")
    model_class = getattr(neuralforecast.models, case.name.removeprefix("nf_").title())
    model = model_class(
        h=case.horizon,
        input_size=case.length,
        windows_batch_size=case.batch,
        max_steps=step_count,
        num_lr_decays=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    forecaster = neuralforecast.NeuralForecast([model], freq="h")
    if variant != "stock":
        tsfast.patch(forecaster)

    def fit() -> None:
        forecaster.fit(series)
        losses = torch.tensor([loss for _, loss in forecaster.models[0].train_trajectories])
        require_finite([losses])

    return fit


def _build_first_step(case: Case, variant: str, device: torch.device) -> Call:
    workload = models.build_workload(case, "stock" if variant == "stock" else "tsfast", device)
    inputs = workload.generate_inputs(0)
    return lambda: workload.run(*inputs)


def _run_first_step(case: Case, device: torch.device) -> None:
    _build_first_step(case, "tsfast", device)()


def prepare_call(case: Case, variant: str, device: torch.device) -> Call:
    """The call to time. A first step needs a process that has not run a model yet."""
    if case.group == "fit":
        _build_fit(case, variant, _WARMUP_STEP_COUNT)()  # compiles the kernels, and loads the libraries
        return _build_fit(case, variant, _WARMUP_STEP_COUNT if case.is_tiny else FIT_STEP_COUNT)
    if variant == "warm_cache":
        process = multiprocessing.get_context("spawn").Process(target=_run_first_step, args=(case, device))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"the process that fills Triton's cache ended with exit code {process.exitcode}")
    elif variant == "cold_cache":
        cache_directory = os.path.abspath(f"triton-cache-{case.name}")  # a worker runs in the log directory
        shutil.rmtree(cache_directory, ignore_errors=True)
        os.environ["TRITON_CACHE_DIR"] = cache_directory
    return _build_first_step(case, variant, device)
