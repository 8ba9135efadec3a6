"""Tables, charts and targets, from synthetic results with known ratios."""

import shutil
from pathlib import Path

import pytest

for package in ("matplotlib", "tabulate"):
    pytest.importorskip(package)

from bench import cases, gpu_plan, report, store, tables  # noqa: E402
from bench.device_results import load_results  # noqa: E402

DOCS = Path(__file__).parents[2] / "docs"
MS = {"tsfast": 2, "eager": 4, "stock": 12, "compiled_stock": 6, "reduce_overhead_stock": 8, "sdpa": 1}
MS |= {"models": 2, "compiled_tsfast": 2, "warm_cache": 1500, "cold_cache": 6000}
PAGES = ("README.md", "docs/benchmarks.md", "docs/benchmark-cases.md", "docs/profiling.md")


def write_results(directory, device_type, measured_cases, **overrides):
    setup = {"status": "ok", "device": f"Test {device_type}", "software": "torch 1", "commit": "abc", "copy_gb_s": 100}
    rows = [
        {"case": case.id, "variant": variant, "ms": MS[variant], "gpu_ms": MS[variant] / 2, "peak_mb": 10 * MS[variant]}
        | setup
        | overrides
        for case in measured_cases
        for variant in case.variants
    ]
    path = store.get_results_path(directory, device_type, "Test")
    store.write_rows(path, rows, store.COLUMNS)
    return path


def list_job_cases(*stages):
    return [case for job in gpu_plan.list_jobs() if job.stage in stages for case in job.cases]


def get_cells(text, title):
    line = next(line for line in text.splitlines() if line.startswith(f"| {title}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.fixture
def generate_docs(tmp_path, capsys):
    """Returns the text of each of PAGES, and then what was printed."""
    (tmp_path / "docs").mkdir()
    for page in PAGES[1:]:
        shutil.copy(DOCS.parent / page, tmp_path / page)
    (tmp_path / "README.md").write_text("before\n<!-- headline -->\nold\n<!-- /headline -->\nafter\n")

    def generate():
        report.main(["--results", str(tmp_path), "--root", str(tmp_path)])
        return *((tmp_path / page).read_text("utf-8") for page in PAGES), capsys.readouterr().out

    return generate


def test_the_headline_shows_the_gpu_first_and_targets_are_only_printed(tmp_path, generate_docs):
    path = write_results(tmp_path, "cuda", list_job_cases(*gpu_plan.STAGES))
    write_results(tmp_path, "cpu", cases.list_cases(is_gpu=False))
    op_row = {"op": "tsfast::decompose", "call_count": 8, "gpu_ms": 0.25, "traffic_mb": 500, "bandwidth_share": 0.75}
    store.merge_op_rows(store.get_ops_path(path), [{"case": list_job_cases("headline")[0].id, **op_row}])
    readme, benchmarks, all_cases, profiling, printed = outputs = generate_docs()

    gpu_part, _, cpu_part = readme.partition("| Training step on a CPU")
    step_cells = ["12.0", "8.00", "4.00", "2.00", "**6.0x**", "6.00 → 1.00", "120 → 20.0"]
    assert get_cells(gpu_part, "NeuralForecast Informer, B=1024") == step_cells
    assert get_cells(gpu_part, "NeuralForecast Autoformer ")[::3] == ["12.0 → 2.00 (**6.0x**)", "0.0 → 6.0"]
    assert get_cells(cpu_part, "Authors' Informer") == ["**6.0x**, 17% of the memory"]
    assert readme.startswith("before\n") and readme.endswith("after\n") and "\nold" not in readme
    assert "commit abc" in readme and (tmp_path / "docs/charts/cuda-test.svg").exists()
    assert get_cells(profiling, "`tsfast::decompose`") == ["8", "250", "500", "75%"]
    assert get_cells(all_cases.partition("tsfast loses")[2], "prob_attention")[-2:] == ["time of SDPA", "0.50x"]

    assert get_cells(printed, "NeuralForecast Informer: speed-up") == ["≥ 5.00x", "6.00x", "met"]
    assert get_cells(printed, "Authors' Informer: wall time over GPU time") == ["≤ 1.15x", "2.00x", "missed"]
    assert get_cells(printed, "Decomposition: mean speed-up")[-1] == "met in 3 of 6 cases"
    assert "missed" not in readme + benchmarks + all_cases
    assert generate_docs() == outputs


def test_an_interrupted_run_gives_tables_of_what_it_measured(tmp_path, generate_docs):
    write_results(tmp_path, "cuda", list_job_cases("headline")[:1], gpu_ms=None)
    readme, benchmarks, *_ = generate_docs()
    assert get_cells(readme, "NeuralForecast Autoformer") == ["12.0", "4.00", "2.00", "**6.0x**", "120 → 20.0"]
    assert "Informer" not in readme and "nan" not in readme and "No CPU results" in benchmarks


def test_the_ratio_of_interleaved_rounds_takes_precedence(tmp_path):
    case = cases.list_cases(is_gpu=False)[0]
    write_results(tmp_path, "cpu", [case], time_ratio=5.5)
    assert load_results(tmp_path)[0].get_speedup(case) == 5.5


def test_every_stored_row_belongs_to_a_case_and_names_its_instruction_set():
    for results in load_results(store.RESULTS_DIRECTORY):
        known_keys = {(case.id, variant) for case in results.cases for variant in case.variants}
        assert {(row["case"], row["variant"]) for row in results.rows} <= known_keys
        assert results.is_gpu or results.device.endswith(")")


def test_counts_are_shown_beside_stock(tmp_path):
    case, path = cases.list_counted_cases()[0], tmp_path / store.COUNTS_FILE
    for variant, launch_count, gb in [("stock", 1200, 26.0), ("tsfast", 127, 10.5)]:
        row = {"case": case.id, "variant": variant, "status": "ok", "launch_count": launch_count, "gb": gb}
        store.merge_row(path, row, store.COUNT_COLUMNS)
    assert get_cells(tables.format_counts(path), case.title) == ["1,200 → 127", "26.0 → 10.5"]


def test_accuracy_is_the_mean_over_seeds_of_one_precision(tmp_path):
    (path := tmp_path / "accuracy.csv").write_text(
        "case,mse,mae,baseline_mse,baseline_mae,precision,device\n"
        "autoformer-ili-24,3.0,1.0,6,2,fp32,cpu\nautoformer-ili-24,5.0,2.0,6,2,fp32,cpu\n"
        "autoformer-ili-24,9.0,9.0,6,2,tf32,cpu\ninformer-etth1-48,0.7,0.6,1,1,fp32,cpu\n"
    )
    text = tables.format_accuracy(path)
    assert get_cells(text, "autoformer-ili-24")[1:] == ["2", "4.000 / 1.500", "3.483 / 1.287", "6.000 / 2.000"]
    assert get_cells(text, "informer-etth1-48")[3] == ""


def test_a_file_without_markers_is_not_modified(tmp_path):
    (path := tmp_path / "README.md").write_text("text")
    with pytest.raises(SystemExit, match="headline"):
        report.fill_block(path, "headline", ["new"])
    assert path.read_text() == "text"


def test_rows_merge_and_an_absent_host_erases_nothing(tmp_path):
    path = tmp_path / "cpu.csv"
    for case_id, ms in [("a", 1.0), ("b", 2.0), ("c", 3.0), ("a", 4.0)]:
        store.merge_row(path, {"case": case_id, "variant": "tsfast", "status": "ok", "ms": ms})
    store.merge_row(path, {"case": "b", "variant": "tsfast", "status": "absent: needs x"})
    store.merge_row(path, {"case": "c", "variant": "tsfast", "status": "failed: wrong"})
    assert {row["case"]: row["ms"] for row in store.read_rows(path)} == {"a": "4", "b": "2", "c": ""}
