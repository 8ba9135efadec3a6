"""Launch counts, grid limits, numbers of specializations, devices and repeatability of the operators."""

import re
from pathlib import Path

import pytest
import torch

import tsfast
import tsfast_kernels
from tests.harness import workloads
from tests.harness.driver import TARGETS, use_fake_gpu
from tests.kernels.support import DEVICE, randint, randn
from tsfast import _compat, ops
from tsfast_kernels.auto_correlation import lags_fft


class OperatorRecorder(_compat.DispatchMode):
    """Records the PyTorch operations that are launches too, and rejects any that involves a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in tensors), f"{operation} involves a CPU tensor"
        if not operation.is_view and "empty" not in operation.__name__:
            self.launches.append(operation.__name__)
        return result


def list_launches(workload, target="sm_90", **shape):
    """The names of a workload's kernels, and of its PyTorch operations. On meta tensors a read on the CPU raises."""
    with use_fake_gpu(target, build=False) as launches, OperatorRecorder() as recorder:
        workload(torch.bfloat16, **shape)
    return [launch.name.removesuffix("_kernel") for launch in launches], recorder.launches


def count_specializations(workload, lengths):
    """The largest number of times that one kernel would be compiled."""
    with use_fake_gpu("sm_90", build=False) as launches:
        for length in lengths:
            workload(torch.bfloat16, length=length)
    names = [name for name, _ in {(launch.name, launch.variant) for launch in launches}]
    return max(names.count(name) for name in names)


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("length", [1, 96, 720])
def test_launch_counts(offline, batch, length):
    auto_correlation = [
        "lag_scores",
        "top_delays",
        "aggregate_delays",
        "aggregate_delays_backward",
        "top_delays_backward",
    ]
    assert [offline(list_launches, workload, batch=batch, length=length) for workload in workloads.OPERATORS] == [
        (["sparsity_measure_gather", "top_queries"], []),
        (["sparse_attention", "sparse_attention_backward"], []),
        (auto_correlation, ["sum.dim_IntList"]),
        (["decompose", "decompose_backward"], []),
    ]


def test_split_keys_take_two_launches_forward_and_three_backward(offline):
    names, operations = offline(list_launches, workloads.run_attention, batch=1, length=20011)
    assert ["backward" in name for name in names] == [False, False, True, True, True]
    assert not operations


def test_lag_scores_by_segments_take_two_launches(offline):
    assert offline(list_launches, workloads.run_lag_scores, length=2880) == (
        ["lag_scores_transform", "lag_scores_frequency"],
        ["sum.dim_IntList"],
    )


@pytest.mark.parametrize("workload", workloads.OPERATORS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [{"batch": 70_000, "length": 96}, {"batch": 1, "length": 5_000_011}], ids=str)
def test_huge_inputs_get_legal_grids_and_no_synchronization(offline, workload, target, shape):
    assert offline(list_launches, workload, target, **shape)[0]


@pytest.mark.parametrize("workload", workloads.OPERATORS)
def test_a_range_of_lengths_needs_few_compilations(offline, workload):
    assert offline(count_specializations, workload, range(96, 400)) <= 8


@pytest.mark.parametrize("length", [769, 1440, 2003, 2880, 20011])
def test_fft_sizes_have_small_factors_and_little_padding(length):
    size = rest = lags_fft.get_fft_size(length)
    for factor in (2, 3, 5, 7):
        while rest % factor == 0:
            rest //= factor
    assert rest == 1
    assert size == length or 2 * length <= size < 2.2 * length


def run_all_operators(x, sample):
    """The outputs and the gradient of each operator."""
    x = x.detach().requires_grad_()
    with tsfast.use_backend("triton"):
        active = ops.top_queries(ops.sparsity_measure(x, x, sample), 5)
        outputs = [
            ops.sparse_attention(x, x, x, active, causal=True),
            ops.auto_correlation(x, x, x, 1, shared=True)[0],
            ops.series_decomp(x.flatten(2), 25)[0].view_as(x),
        ]
    return outputs, [torch.autograd.grad(output, x, x.detach()) for output in outputs]


def test_results_repeat_bit_for_bit():
    """Without a GPU the access checks add that no kernel uses an atomic."""
    shape = (4, 1440, 8, 64) if DEVICE.type == "cuda" else (1, 24, 2, 8)
    x, sample = randn(*shape) / 4, randint(0, shape[1], shape[1], 4)
    torch.testing.assert_close(run_all_operators(x, sample), run_all_operators(x, sample), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    x, sample = randn(1, 40, 2, 8), randint(0, 40, 40, 4)
    actual, expected = run_all_operators(x.cuda(1), sample.cuda(1)), run_all_operators(x, sample)
    torch.testing.assert_close(actual, expected, check_device=False)


def test_the_kernels_do_not_import_tsfast():
    paths = list(Path(tsfast_kernels.__file__).parent.rglob("*.py"))
    assert paths
    assert not [path for path in paths if re.search(r"^\s*(from|import) tsfast\b", path.read_text(), re.MULTILINE)]
