"""The fused layer ops' kernels, compiled for real targets through their launchers."""

import pytest
import torch

from tests.harness import layers
from tests.harness.driver import TARGETS
from tests.harness.resources import compile_and_inspect, count_resident_programs
from tests.kernels.test_launches import count_specializations, list_launches

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
each_workload = pytest.mark.parametrize("workload", layers.WORKLOADS)


@each_workload
@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_75", FP16), ("sm_86", FP32), ("sm_90", BF16), ("sm_100", FP32), ("sm_120", FP16)],
    ids=str,
)
def test_no_spills_and_wide_loads(offline, workload, target, dtype):
    report = offline(compile_and_inspect, target, workload, dtype)
    assert report
    for kernel in report:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.widest_load == 16, kernel


def test_autoformers_block_runs_two_programs_per_sm_on_hopper(offline):
    _, backward = offline(compile_and_inspect, "sm_90", layers.run_feed_forward, FP32, norm=False, has_biases=False)
    assert (backward.spilled_bytes, count_resident_programs(backward, "sm_90")) == (0, 2)


@each_workload
def test_amd(offline, workload):
    assert offline(compile_and_inspect, "gfx942", workload, BF16)


@pytest.mark.parametrize(
    ("workload", "shape"),
    [
        (layers.run_feed_forward, {"width": 32, "hidden": 16, "tf32": False}),
        (layers.run_feed_forward, {"width": 16, "hidden": 64, "norm": False}),
        (layers.run_projections, {"inputs": 21}),
        (layers.run_norms, {"batch": 2, "width": 2048}),
    ],
)
def test_the_largest_tiles_fit_the_smallest_shared_memory(offline, workload, shape):
    report = offline(compile_and_inspect, "sm_86", workload, FP32, **shape)
    assert max(kernel.shared_bytes for kernel in report) <= TARGETS["sm_86"].shared_memory


@each_workload
def test_sizes_of_one(offline, workload):
    """Triton turns an integer argument of 1 into a constant, which the interpreter does not."""
    assert offline(compile_and_inspect, "sm_90", workload, FP16, batch=1, length=1, heads=1, width=1)


@each_workload
@pytest.mark.parametrize("shape", [{"batch": 70_000, "length": 96}, {"batch": 1, "length": 5_000_011}], ids=str)
def test_huge_inputs_get_legal_grids_and_no_host_reads(offline, workload, shape):
    assert offline(list_launches, workload, "sm_90", **shape)[0]


@each_workload
def test_lengths_in_turn_need_few_compiles(offline, workload):
    assert offline(count_specializations, workload, range(96, 400)) <= 3  # as many as one step launches of a kernel
