"""The pytest session behind `tsfast bench`. This module is also the test file that the session collects."""

import contextlib
import dataclasses
import io
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from tsfast.benchmarking.fixture import run_with_fixture
from tsfast.benchmarking.measurement import Benchmark
from tsfast.benchmarking.operators import OperatorCase
from tsfast.benchmarking.results import OperatorResult, summarize_error

_PLUGIN_NAME = "tsfast-bench"


class _OperatorPlugin:
    """Parametrises `test_operator`, and measures each variant interleaved with tsfast at the same shape."""

    __name__ = _PLUGIN_NAME

    def __init__(
        self,
        cases: Sequence[OperatorCase],
        variants: Sequence[str],
        budget_seconds: float,
        on_result: Callable[[OperatorResult], object],
    ) -> None:
        self._cases = {case.id: case for case in cases}
        self._variants, self._budget_seconds, self._on_result = variants, budget_seconds, on_result
        self._case: OperatorCase | None = None
        self._tsfast_benchmark: Benchmark | None = None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        parameters = [(case_id, variant) for case_id in self._cases for variant in self._variants]
        metafunc.parametrize(("case_id", "variant"), parameters)

    def measure_variant(self, fixture: Any, case_id: str, variant: str) -> None:
        if self._case is None or self._case.id != case_id:
            # A copy, so that the float64 results which a case caches are freed with the next case.
            self._case, self._tsfast_benchmark = dataclasses.replace(self._cases[case_id]), None
        fixture.group = case_id
        fixture.extra_info["host"] = self._case.host
        try:
            benchmark = Benchmark(self._case.build_workload(variant), self._case.device)
            measurement = run_with_fixture(fixture, benchmark, self._tsfast_benchmark, self._budget_seconds)
        except Exception as error:
            self._on_result(OperatorResult(self._cases[case_id], variant, failure=summarize_error(error)))
            pytest.skip(summarize_error(error))
        if variant == "tsfast":
            self._tsfast_benchmark = benchmark
        self._on_result(OperatorResult(self._cases[case_id], variant, measurement))


def test_operator(benchmark: Any, pytestconfig: pytest.Config, case_id: str, variant: str) -> None:
    plugin: Any = pytestconfig.pluginmanager.get_plugin(_PLUGIN_NAME)
    plugin.measure_variant(benchmark, case_id, variant)


def run_suite(
    cases: Sequence[OperatorCase],
    variants: Sequence[str],
    budget_seconds: float,
    json_path: Path | None,
    on_result: Callable[[OperatorResult], object],
) -> None:
    """Run pytest without the user's configuration files, plugins and PYTEST_ variables."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, environment, clear=True),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        arguments = [__file__, "-c", os.devnull, f"--rootdir={Path(__file__).parent}", "--noconftest", "--capture=no"]
        arguments += ["--assert=plain", "--import-mode=importlib", "-p", "no:cacheprovider"]
        arguments += ["-p", "pytest_benchmark.plugin", f"--benchmark-storage={directory}", "--benchmark-quiet"]
        if json_path is not None:
            arguments.append(f"--benchmark-json={json_path}")
        exit_code = pytest.main(arguments, plugins=[_OperatorPlugin(cases, variants, budget_seconds, on_result)])
    if exit_code == pytest.ExitCode.INTERRUPTED and "KeyboardInterrupt" in output.getvalue():
        raise KeyboardInterrupt
    if exit_code != pytest.ExitCode.OK:
        raise RuntimeError(f"pytest ended with exit code {exit_code}:\n{output.getvalue()}")
