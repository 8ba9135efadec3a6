"""The real launchers, compiled for real targets. Exceeding a target's shared memory raises, as it would on the GPU."""

import pytest
import torch

from tests.harness import workloads
from tests.harness.driver import TARGETS
from tests.harness.resources import compile_and_inspect, count_resident_programs
from tsfast_kernels.common import assembler

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
SELECTION_KERNELS = {"top_queries_kernel", "top_delays_kernel"}  # their inputs are tiny, with rows of any alignment
MATMUL_KERNELS = {
    "sparsity_measure_dense_kernel",
    "sparse_attention_kernel",
    "sparse_attention_backward_kernel",
    "lag_scores_kernel",
    "lag_scores_transform_kernel",
    "lag_scores_frequency_kernel",
}
# fp32 attention over heads of 64 channels needs all 255 registers, and keeps a few per-row values in local memory.
WIDE_ATTENTION_SPILL_BYTES = 152 if assembler.FAULTY else 48


def assert_efficient(report, target, dtype):
    assert report
    for kernel in report:
        is_wide_attention = kernel.kernel.startswith("sparse_attention") and dtype == FP32 and kernel.registers == 255
        assert kernel.spilled_bytes <= (WIDE_ATTENTION_SPILL_BYTES if is_wide_attention else 0), kernel
        if kernel.kernel.startswith("decompose"):
            assert kernel.widest_load >= 2 * dtype.itemsize, kernel
        elif kernel.kernel not in SELECTION_KERNELS:
            assert kernel.widest_load == 16, kernel
        backward = kernel.kernel == "sparse_attention_backward_kernel"
        plain_fp32 = (
            backward and dtype == FP32 and target in ("sm_86", "sm_120")
        )  # too little shared memory for the split
        if kernel.kernel in MATMUL_KERNELS and target != "sm_75" and not plain_fp32:
            assert kernel.matrix_unit, kernel


@pytest.mark.parametrize(
    ("target", "dtype", "width", "length", "causal"),
    [
        ("sm_80", FP32, 64, 720, True),
        ("sm_80", BF16, 32, 96, False),
        ("sm_86", FP32, 32, 96, False),
        ("sm_86", FP32, 64, 720, True),
        ("sm_90", FP32, 32, 96, False),
        ("sm_90", FP32, 64, 720, True),
        ("sm_90", BF16, 64, 720, True),
    ],
    ids=str,
)
def test_prob_attention_is_efficient(offline, target, dtype, width, length, causal):
    shape = {"width": width, "length": length}
    report = offline(compile_and_inspect, target, workloads.run_attention, dtype, causal=causal, **shape)
    for form in ["per_query", "shared"]:
        report += offline(compile_and_inspect, target, workloads.run_measure, dtype, form=form, **shape)
    assert_efficient(report, target, dtype)


@pytest.mark.parametrize(("target", "dtype"), [("sm_75", FP16), ("sm_100", FP32), ("sm_120", FP32)], ids=str)
def test_attention_is_efficient_on_a_t4_and_on_blackwell(offline, target, dtype):
    assert_efficient(offline(compile_and_inspect, target, workloads.run_attention, dtype, causal=True), target, dtype)


@pytest.mark.skipif(assembler.FAULTY, reason="this ptxas needs larger key blocks, which fill the shared memory")
def test_two_programs_of_the_fp32_backward_pass_share_an_sm(offline):
    _, backward = offline(compile_and_inspect, "sm_90", workloads.run_attention, FP32, causal=True)
    assert count_resident_programs(backward, "sm_90") >= 2


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_80", FP16), ("sm_86", FP32), ("sm_90", FP32), ("sm_90", BF16)], ids=str
)
@pytest.mark.parametrize("workload", [workloads.run_auto_correlation, workloads.run_decomposition])
def test_autoformer_operators_are_efficient(offline, workload, target, dtype):
    assert_efficient(offline(compile_and_inspect, target, workload, dtype), target, dtype)


@pytest.mark.parametrize(
    ("target", "dtype", "batch", "length"),
    [("sm_90", FP32, 1024, 96), ("sm_90", FP32, 32, 701), ("sm_90", BF16, 32, 2880), ("sm_100", FP32, 32, 1440),
     ("sm_75", FP32, 32, 720)],
    ids=str,
)  # fmt: skip
def test_lag_scores_are_efficient(offline, target, dtype, batch, length):
    assert_efficient(
        offline(compile_and_inspect, target, workloads.run_lag_scores, dtype, batch, length), target, dtype
    )


@pytest.mark.parametrize(
    ("workload", "options"),
    [
        (workloads.run_attention, {}),
        (workloads.run_attention, {"batch": 1, "length": 2880, "causal": True, "masked": True}),  # split keys
        (workloads.run_auto_correlation, {"batch": 1, "length": 2003}),  # FFT
        (workloads.run_decomposition, {"residual": True}),
    ],
)
def test_other_paths_do_not_spill(offline, workload, options):
    report = offline(compile_and_inspect, "sm_90", workload, BF16, **options)
    assert {kernel.spilled_bytes for kernel in report} == {0}, report


@pytest.mark.parametrize("workload", workloads.OPERATORS)
def test_amd(offline, workload):
    report = offline(compile_and_inspect, "gfx942", workload, BF16)
    assert all(bool(kernel.matrix_unit) == (kernel.kernel in MATMUL_KERNELS) for kernel in report), report


@pytest.mark.parametrize(
    ("target", "dtype", "width"),
    [("sm_75", FP16, 256), ("sm_86", FP32, 256), ("sm_86", FP16, 128), ("gfx942", FP32, 256)],
    ids=str,
)
def test_wide_heads_fit_the_smallest_shared_memory(offline, target, dtype, width):
    report = offline(compile_and_inspect, target, workloads.run_attention, dtype, width=width, causal=True)
    report += offline(compile_and_inspect, target, workloads.run_measure, dtype, width=width, form="exact")
    assert max(kernel.shared_bytes for kernel in report) <= TARGETS[target].shared_memory


@pytest.mark.parametrize("workload", workloads.OPERATORS)
def test_sizes_of_one(offline, workload):
    """Triton turns an integer argument of 1 into a constant, which the interpreter does not."""
    assert offline(compile_and_inspect, "sm_90", workload, FP16, batch=1, length=1, heads=1, width=1)


@pytest.mark.parametrize("workload", [workloads.run_measure, workloads.run_decomposition])
def test_strides_beyond_32_bits(offline, workload):
    assert offline(compile_and_inspect, "sm_90", workload, FP32, batch=2, length=2**22 + 1)
