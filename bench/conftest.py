import contextlib
from pathlib import Path

import pytest

import tsfast
from bench import rows, store
from bench.cases import list_cases
from tsfast.benchmarking import machine
from tsfast.benchmarking.results import format_optional
from tsfast.benchmarking.workload import VARIANTS
from tsfast.hosts.report import format_table

_ROWS = pytest.StashKey[list[dict]]()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="the directory of result files (default: bench/results)")
    parser.addoption("--tiny", action="store_true", help="run the cases at a tiny size, to test the benchmarks")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: a subset that takes a few minutes")
    config.addinivalue_line("markers", "headline: the training steps in the README's table")
    if config.option.tiny and not config.option.results:
        raise pytest.UsageError("--tiny needs --results DIRECTORY, so that its times are not stored with real ones")
    config.stash[_ROWS] = []


def pytest_generate_tests(metafunc):
    parameters = []
    for case in list_cases(is_gpu=machine.get_default_device().type == "cuda"):
        for variant in case.variants:
            marks = []
            if case.is_quick and not (VARIANTS[variant].compile_mode or VARIANTS[variant].backend):
                marks.append(pytest.mark.quick)
            if case.is_headline_step and variant in ("tsfast", "eager", "stock"):
                marks.append(pytest.mark.headline)
            parameters.append(pytest.param(case, variant, id=f"{case.id}-{variant}", marks=marks))
    metafunc.parametrize(("case", "variant"), parameters)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """A baseline is interleaved with tsfast, so selecting it with `-k` or `-m` selects tsfast for the same case."""
    parameters = {item: item.callspec.params for item in items}
    yield
    selected_items = set(items)
    selected_cases = {parameters[item]["case"] for item in selected_items}
    items[:] = [
        item
        for item, params in parameters.items()
        if item in selected_items or (params["case"] in selected_cases and params["variant"] == "tsfast")
    ]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    table = [("case", "variant", "ms", "tsfast speed-up", "peak MB", "status")]
    for row in config.stash[_ROWS]:
        templates = {"ms": "{:.3f}", "time_ratio": "{:.2f}x", "peak_mb": "{:.1f}"}
        figures = [format_optional(row.get(column), template) for column, template in templates.items()]
        table.append((row["case"], row["variant"], *figures, row["status"]))
    if len(table) > 1:
        terminalreporter.section("speed-ups")
        terminalreporter.line(format_table(table))


@pytest.fixture(scope="session")
def device():
    """On a GPU the kernels are requested by name, so that a fallback to PyTorch is never timed as theirs."""
    device = machine.get_default_device()
    with tsfast.use_backend("triton") if device.type == "cuda" else contextlib.nullcontext():
        yield device


@pytest.fixture(scope="session")
def record_outcome(pytestconfig, device):
    setup = rows.describe_setup(device, rows.get_commit())
    setup["copy_gb_s"] = machine.measure_copy_bandwidth(device) / 1e9
    path = store.get_results_path(pytestconfig.option.results or store.RESULTS_DIRECTORY, device.type, setup["device"])

    def record(case, variant, outcome):
        row = rows.create_row(case, variant, outcome) | setup
        pytestconfig.stash[_ROWS].append(row)
        store.merge_row(path, row)

    return record


@pytest.fixture(scope="session")
def tsfast_benchmarks():
    """The `Benchmark` of the tsfast variant, by case. It holds only the current case."""
    return {}
