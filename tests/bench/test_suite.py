"""The workloads of bench/, at tiny sizes."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tsfast
from bench import cases, gpu_plan, gpu_worker, store
from bench.cases import Case
from bench.workloads import build_workload, one_shot
from tsfast.benchmarking import ParityError, machine
from tsfast.benchmarking.measurement import Benchmark
from tsfast.ops.definition import Op
from tsfast.testing.stock import MissingHostError

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def create_tiny_case(group, name, **fields):
    return Case(group, name, 32, 96, horizon=0 if group in ("operator", "layer") else 24, **fields).shrink_sizes()


def build_or_skip(case, variant):
    try:
        return build_workload(case, variant, CPU)
    except MissingHostError as error:
        pytest.skip(str(error))


def test_pytest_stores_a_baseline_with_its_ratio_to_tsfast(tmp_path):
    pytest.importorskip("pytest_benchmark")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    case_id = "operator-prob_attention-train-fp32-B32-L96-H8-E64"
    command = [sys.executable, "-m", "pytest", "bench", "--tiny", f"--results={tmp_path}", "-k", f"{case_id}-sdpa"]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and "Median" in process.stdout, process.stdout
    baseline_row, tsfast_row = store.read_rows(*tmp_path.iterdir())
    assert (baseline_row["variant"], tsfast_row["variant"]) == ("sdpa", "tsfast")
    assert float(baseline_row["time_ratio"]) > 0 and float(tsfast_row["error"]) < 1e-5
    assert float(tsfast_row["min_traffic_mb"]) == pytest.approx(10 * 2 * 48 * 32 * 4 / 1e6)


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        (create_tiny_case("layer", "informer_attention"), "tsfast"),
        (create_tiny_case("layer", "autoformer_encoder", dtype="bf16"), "tsfast"),
        (create_tiny_case("step", "nf_dlinear", mode="infer"), "compiled_stock"),
        (create_tiny_case("step", "hf_autoformer"), "eager"),
        (create_tiny_case("step", "authors_informer"), "models"),
        *((create_tiny_case("forecasting", name), "tsfast") for name in (*cases.FORECASTING[:3], "informer_forecast")),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_workloads_pass_their_check_and_are_timed(case, variant, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    benchmark = Benchmark(build_or_skip(case, variant), CPU)
    benchmark.measure_wall_time(budget_seconds=0)
    assert benchmark.measurement.ms > 0 and set(vars(benchmark.measurement)) == set(store.FIGURES)


def test_a_step_with_a_wrong_gradient_is_never_timed(monkeypatch):
    case = replace(create_tiny_case("step", "nf_autoformer"), batch=11)  # a batch size that no probe of `patch` uses
    workload, run_pass = build_or_skip(case, "tsfast"), Op.run_pass

    def scale_gradients(op, name, function, args):
        results = run_pass(op, name, function, args)
        if name.endswith("_backward"):
            return [x * 1.05 if x is not None and len(x) == case.batch else x for x in results]
        return results

    monkeypatch.setattr(Op, "run_pass", scale_gradients)
    with pytest.raises(ParityError, match="result 1 has relative error"):
        Benchmark(workload, CPU)


def test_a_worker_sends_wall_times_and_then_op_rows(monkeypatch):
    pytest.importorskip("neuralforecast")
    monkeypatch.setattr(machine, "retain_heap", lambda: False)
    monkeypatch.setattr(machine, "get_default_device", lambda: CPU)
    results = []
    channel = SimpleNamespace(send_result=results.append, acquire_machine=contextlib.nullcontext)
    job = next(job for job in gpu_plan.list_jobs() if job.name == "train-nf_informer")
    gpu_worker.JobRunner(channel, "abc", is_tiny=True).run_job(job)
    *timed, ops = results
    assert [(result.rows[0]["variant"], result.rows[0]["status"]) for result in timed] == [
        (variant, "ok") for variant in ("tsfast", "eager", "stock")
    ]
    assert ops.table == "ops" and ops.rows and all(row["op"].startswith("tsfast::") for row in ops.rows)


def test_the_timed_fit_trains_a_patched_model(tmp_path, monkeypatch):
    neuralforecast = pytest.importorskip("neuralforecast")
    monkeypatch.chdir(tmp_path)
    fit, fitted = neuralforecast.NeuralForecast.fit, []
    monkeypatch.setattr(neuralforecast.NeuralForecast, "fit", lambda self, df: fitted.append(self) or fit(self, df))
    one_shot.prepare_call(create_tiny_case("fit", "nf_informer"), "tsfast", CPU)()
    assert len(fitted) == 2 and fitted[0] is not fitted[1] and tsfast.is_patched(fitted[1].models[0])


@pytest.mark.parametrize("is_gpu", [False, True])
def test_case_ids_are_unique(is_gpu):
    case_ids = [case.id for case in cases.list_cases(is_gpu)]
    assert len(set(case_ids)) == len(case_ids)
