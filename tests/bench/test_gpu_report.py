"""The GPU report: its order, its scheduler, and one job at a tiny size."""

import math
import time

import pytest
import torch

from bench import cases, gpu_plan, gpu_report, scheduler, store
from tsfast.benchmarking.workload import VARIANTS

PRELUDE = "import sys, time; from bench.scheduler import Channel; channel = Channel(int(sys.argv[1]))\n"
HANG = "time.sleep(600)"


def run_programs(directory, programs, timeout=60):
    tasks = [
        scheduler.Task(name, ["-c", f"{PRELUDE}{code}\nchannel.send_result(None)"]) for name, code in programs.items()
    ]
    results = []
    return scheduler.run_tasks(tasks, 4, time.monotonic() + timeout, directory, results.append), results


def test_no_compiled_baseline_starts_before_the_headline_is_saved():
    headline_cases = [case for job in gpu_plan.list_jobs() if job.stage == gpu_plan.STAGES[0] for case in job.cases]
    assert {case.variants for case in headline_cases} == {("tsfast", "eager", "stock")}
    assert not any(VARIANTS[variant].compile_mode for variant in headline_cases[0].variants)


def test_each_job_has_a_unique_name_and_measures_known_cases():
    jobs = gpu_plan.list_jobs()
    known_cases = cases.list_cases(is_gpu=True) + cases.list_one_shot_cases()
    known_keys = {(case.id, variant) for case in known_cases for variant in case.variants}
    keys = [(case.id, variant) for job in jobs for case in job.cases for variant in case.variants]
    assert len({job.name for job in jobs}) == len(jobs) and all(job.cases for job in jobs)
    assert len(set(keys)) == len(keys) and set(keys) <= known_keys


def test_other_workers_are_suspended_while_one_has_the_machine(tmp_path):
    appending = """
import os
with open("bytes", "wb", buffering=0) as file:
    while not os.path.exists("released"):
        file.write(b"x"); time.sleep(0.001)
"""
    observing = """
import os
while not os.path.exists("bytes"): time.sleep(0.001)
with channel.acquire_machine():
    time.sleep(0.1); size = os.path.getsize("bytes"); time.sleep(0.1)
    channel.send_result(("growth", os.path.getsize("bytes") - size))
open("released", "w").close()
"""
    outcomes, results = run_programs(tmp_path, {"appending": appending, "observing": observing})
    assert outcomes == {"appending": True, "observing": True} and results == [("growth", 0)]


def test_a_worker_that_crashes_while_it_has_the_machine_releases_it(tmp_path):
    programs = {"crashing": "import os\nwith channel.acquire_machine(): os._exit(3)"}
    programs["next"] = "time.sleep(0.1)\nwith channel.acquire_machine(): channel.send_result(1)"
    assert run_programs(tmp_path, programs) == ({"crashing": False, "next": True}, [1])


def test_the_deadline_stops_a_hanging_worker_and_keeps_its_results(tmp_path, monkeypatch):
    results = []
    monkeypatch.setattr(scheduler.time, "monotonic", lambda: math.inf if results else 0)
    task = scheduler.Task("hanging", ["-c", f"{PRELUDE}channel.send_result(1); {HANG}"])
    assert scheduler.run_tasks([task], 1, 60, tmp_path, results.append) == {"hanging": None}
    assert results == [1]


def test_a_job_prints_and_saves_its_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TSFAST_HOSTS", str(tmp_path))
    arguments = ["--tiny", f"--results={tmp_path}", f"--logs={tmp_path}", "--commit=abc", "train-authors_informer"]
    assert gpu_report.main(arguments) == 0
    rows = store.read_rows(*tmp_path.glob("*.csv"))
    assert [row["variant"] for row in rows] == ["eager", "stock", "tsfast"]
    assert {(row["status"], row["commit"]) for row in rows} == {("absent: needs Informer2020 in TSFAST_HOSTS", "abc")}
    assert capsys.readouterr().out.count("absent: needs Informer2020") == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cpu_is_never_stored_as_a_gpu(tmp_path, capsys):
    with pytest.raises(SystemExit):
        gpu_report.main([f"--results={tmp_path}", f"--logs={tmp_path}"])
    assert "finds no GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())
