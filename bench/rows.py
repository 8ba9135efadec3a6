"""Build the rows of a result file."""

import dataclasses
import subprocess
from pathlib import Path

import torch

from bench.cases import Case
from bench.store import Row
from tsfast.benchmarking import Measurement, machine
from tsfast.benchmarking.results import summarize_error
from tsfast.testing.stock import MissingHostError


def get_commit() -> str:
    """The abbreviated hash of the checkout's HEAD, or "" outside a git repository."""
    try:
        command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def describe_setup(device: torch.device, commit: str) -> Row:
    """The columns that all rows of a run share. On a CPU it also switches the process to a warm allocator."""
    software = machine.describe_software(device)
    if device.type == "cpu" and machine.retain_heap():
        software += "; warm allocator"
    return {"device": machine.get_device_name(device), "software": software, "commit": commit}


def create_row(case: Case, variant: str, outcome: Measurement | Exception) -> Row:
    row = {"case": case.id, "variant": variant}
    if isinstance(outcome, Measurement):
        return row | {"status": "ok"} | dataclasses.asdict(outcome)
    if isinstance(outcome, MissingHostError):
        return row | {"status": f"absent: {outcome}"}
    return row | {"status": f"failed: {summarize_error(outcome)}"}
