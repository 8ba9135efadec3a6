"""Build the workload for one variant of a case."""

import torch

from bench.cases import Case
from bench.workloads import forecasting, models
from tsfast.benchmarking.operators import OperatorCase, Shape
from tsfast.benchmarking.workload import Workload
from tsfast.testing import stock


def build_workload(case: Case, variant: str, device: torch.device) -> Workload:
    """Raises `MissingHostError` if the variant needs code that is not installed."""
    if case.group == "operator":
        shape, host = Shape(case.batch, case.length, case.heads, case.head_dim), stock.find_operator_host(case.name)
        return OperatorCase(case.name, shape, case.dtype, case.mode, device, host).build_workload(variant)
    if case.group == "forecasting":
        return forecasting.build_workload(case, device)
    return models.build_workload(case, variant, device)
