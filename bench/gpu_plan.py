"""The jobs of the GPU report, in stages. Each job is one process."""

from dataclasses import replace
from typing import Literal, NamedTuple

from bench.cases import OPERATORS, Case, list_cases, list_one_shot_cases
from bench.store import Row

OPERATOR_LENGTHS = (96, 720, 1440)
STAGES = ("headline", "baselines", "more")


class Job(NamedTuple):
    name: str
    stage: str
    cases: tuple[Case, ...]  # each with the variants that this job measures


class JobResult(NamedTuple):
    """What a worker sends to the report."""

    table: Literal["results", "ops"]
    device_type: str
    device_name: str
    rows: list[Row]


def _create_job(name: str, stage: str, cases: list[Case], *variants: str) -> Job:
    selected = [replace(case, variants=tuple(filter(case.variants.__contains__, variants))) for case in cases]
    return Job(name, stage, tuple(selected))


def list_jobs() -> list[Job]:
    """In order of priority. The headline stage needs no `torch.compile`, whose duration is unpredictable."""
    cases = list_cases(is_gpu=True)
    steps = [case for case in cases if case.group == "step"]
    headline_steps = [case for case in steps if case.is_headline_step]
    jobs = []

    def add_step_job(prefix: str, stage: str, case: Case) -> None:
        jobs.append(_create_job(f"{prefix}-{case.name}", stage, [case], "tsfast", "eager", "stock"))

    def select_operator_cases(name: str, dtype: str) -> list[Case]:
        key = (name, "headline", "train", dtype)
        return [c for c in cases if (c.name, c.role, c.mode, c.dtype) == key and c.length in OPERATOR_LENGTHS]

    for case in headline_steps:
        add_step_job("train", "headline", case)
    for case in headline_steps:
        add_step_job("infer", "headline", replace(case, batch=1, mode="infer"))

    for case in list_one_shot_cases():
        if case.group == "fit":
            jobs.append(Job(f"fit-{case.name}", "baselines", (case,)))
        else:
            jobs += [_create_job(f"first-{case.name}-{name}", "baselines", [case], name) for name in case.variants]
    for case in headline_steps:
        if not case.name.startswith("hf"):  # their stock models do not compile on torch 2.11
            jobs.append(_create_job(f"compiled-{case.name}", "baselines", [case], "reduce_overhead_stock"))
    for name in OPERATORS:
        operator_cases = select_operator_cases(name, "fp32")
        jobs.append(_create_job(f"operator-{name}", "baselines", operator_cases, "tsfast", "stock", "sdpa"))

    for case in steps:
        if (case.role, case.mode, case.dtype) == ("long", "train", "fp32"):
            add_step_job("long", "more", case)
    for case in headline_steps:
        add_step_job("single", "more", replace(case, batch=1))
        if not case.name.startswith("hf"):
            add_step_job("bf16", "more", replace(case, dtype="bf16"))
    add_step_job("train", "more", next(case for case in steps if case.name == "nf_dlinear"))
    half_cases = select_operator_cases("prob_attention", "bf16")
    jobs.append(_create_job("operator-prob_attention-bf16", "more", half_cases, "tsfast", "stock", "sdpa"))
    for name in OPERATORS:
        compiled_cases = [case for case in select_operator_cases(name, "fp32") if case.length == 720]
        jobs.append(_create_job(f"compiled-{name}", "more", compiled_cases, "compiled_stock"))
    return jobs
