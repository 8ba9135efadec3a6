"""Operator workloads, `benchmark_operator` and `tsfast bench`."""

import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tsfast import cli
from tsfast.benchmarking import ParityError, benchmark_operator, machine
from tsfast.benchmarking.operators import OPERATORS, OperatorCase, Shape
from tsfast.benchmarking.workload import DTYPES, MODES
from tsfast.testing import stock

CPU = torch.device("cpu")
SHAPE = Shape(2, 49, 2, 8)


@pytest.fixture
def run_bench(monkeypatch, tmp_path, capsys):
    """Runs `tsfast bench` in an empty directory, and returns its output."""
    pytest.importorskip("pytest_benchmark")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "retain_heap", lambda: False)
    monkeypatch.setattr(machine, "get_cache_bytes", lambda device: 0)
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)

    def run(arguments):
        assert cli.main(["bench", *arguments.split(), "--seconds", "0.001"]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def without_hosts(monkeypatch):
    monkeypatch.delenv("TSFAST_HOSTS", raising=False)
    monkeypatch.setattr(stock, "is_installed", lambda package: False)


@pytest.mark.parametrize("name", OPERATORS)
@given(
    shape=st.builds(Shape, st.integers(1, 3), st.integers(1, 70), st.integers(1, 3), st.integers(1, 20)),
    dtype=st.sampled_from(list(DTYPES)),
    mode=st.sampled_from(MODES),
)
def test_tsfast_passes_the_parity_check_at_any_shape(name, shape, dtype, mode):
    workload = OperatorCase(name, shape, dtype, mode, CPU).build_workload("tsfast")
    assert workload.check_parity() <= 3e-2
    assert workload.run(*workload.generate_inputs(1))[0].requires_grad == (mode == "train")


@pytest.mark.parametrize("host", ["neuralforecast", "authors"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", OPERATORS)
def test_stock_operators_pass_the_same_check(name, dtype, host):
    try:
        workload = OperatorCase(name, SHAPE, dtype, "train", CPU, host).build_workload("stock")
    except stock.MissingHostError as error:
        pytest.skip(str(error))
    assert workload.check_parity() <= 3e-2


def test_planted_queries_are_selected_with_any_key_sample():
    workload = OperatorCase("prob_attention", SHAPE, "fp32", "infer", CPU).build_workload("tsfast")
    inputs = workload.generate_inputs(0)
    first_output, *other_outputs = (workload.run(*inputs)[0] for _ in range(20))
    for output in other_outputs:
        torch.testing.assert_close(output, first_output)


@pytest.fixture
def documented_kernel():
    """`my_decomposition` from the manual."""
    page = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace := {})
    return namespace["my_decomposition"]


def test_a_users_kernel_is_checked_and_timed(documented_kernel, request):
    pytest.importorskip("pytest_benchmark")
    fixture = request.getfixturevalue("benchmark")
    measurement = benchmark_operator(fixture, "decomposition", (2, 96, 8, 64), documented_kernel)
    assert measurement.ms > 0 and fixture.extra_info["error"] == measurement.error < 1e-5


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda seasonal, trend: (seasonal, trend * 1.01), "result 1 has relative error 1.0e-02"),
        (lambda seasonal, trend: (seasonal, trend.detach() + 0 * trend), "result 2 has relative error"),
        (lambda seasonal, trend: (seasonal * torch.nan, trend), "result 0 has relative error nan"),
    ],
    ids=["output", "gradient", "nan"],
)
def test_a_wrong_kernel_is_never_timed(modify, message, documented_kernel):
    fixture = type("Fixture", (), {})()  # it has no method that could time a call
    with pytest.raises(ParityError, match=message):
        benchmark_operator(fixture, "decomposition", (2, 96, 8, 64), lambda x: modify(*documented_kernel(x)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("attention", SHAPE), "operator must be one of prob_attention"),
        (("decomposition", (2, 96, 64)), r"shape must be \(B, L, H, E\)"),
        (("decomposition", (0, 96, 8, 64)), "shape must hold positive sizes"),
        (("decomposition", SHAPE, "sdpa"), "got 'sdpa'"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        benchmark_operator(type("Fixture", (), {})(), *arguments)


def test_a_sweep_prints_each_variant_and_writes_json_and_a_plot(run_bench, without_hosts, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "conftest.py").write_text("raise SystemExit('the configuration of the user was loaded')")
    output = run_bench("prob_attention --shape 8,9,4,32 --lengths 48,96 --json run.json --plot run.svg")
    variants = ["tsfast", "reference", "compiled_reference", "sdpa"]
    expected_rows = [(length, variant) for length in ("48", "96") for variant in variants]
    assert re.findall(r"^(\d+) +(\w+) +[\d.]+ ", output, re.M) == expected_rows
    assert "the baseline is tsfast's reference backend" in output

    benchmarks = json.loads((tmp_path / "run.json").read_text())["benchmarks"]
    assert [entry["params"]["variant"] for entry in benchmarks] == variants * 2
    assert benchmarks[0]["extra_info"]["ms"] == pytest.approx(benchmarks[0]["stats"]["median"] * 1e3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conftest.py", "run.json", "run.svg"]


def test_a_baseline_that_fails_is_listed_with_its_error(run_bench, without_hosts):
    output = run_bench("decomposition --shape 8,96,4,32 --baselines stock")
    assert "stock failed at L=96: MissingHostError: needs neuralforecast" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 32,720,8", "expected four positive integers B,L,H,E"),
        ("--shape 2,9,2,8 --lengths 96,0", "expected positive integers"),
        ("--shape 2,9,2,8 --json missing/run.json", "--json must be a file in an existing directory"),
        ("--shape 2,9,2,8 --plot run.txt", "--plot must be an image file"),
        ("--shape 2,9,2,8 --baselines sdpa", "applies only to prob_attention"),
    ],
)
def test_invalid_options_are_rejected_before_any_work(arguments, message, run_bench, capsys):
    with pytest.raises(SystemExit):
        run_bench(f"decomposition {arguments}")
    assert message in capsys.readouterr().err
