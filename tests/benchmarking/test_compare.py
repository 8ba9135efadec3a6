"""`compare` takes its difference in full fp32, its times with the user's flags, and leaves the flags unchanged."""

import contextlib
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsfast
from tsfast._compat import set_fp32_precision
from tsfast.benchmarking import memory
from tsfast.benchmarking.precision import use_full_precision
from tsfast.testing.examples import Sizes, build_huggingface_example

BACKENDS = torch.backends
ROOT_FLAG = ("generic", "all")
PARENT_FLAGS = [ROOT_FLAG, ("cuda", "all"), ("mkldnn", "all")]
OPERATOR_FLAGS = [("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")]
FLAGS = PARENT_FLAGS + OPERATOR_FLAGS
ALL_INHERITED = ("none",) * len(FLAGS)
READERS = {
    "matmul": lambda: BACKENDS.cuda.matmul.fp32_precision,
    "CPU matmul": lambda: BACKENDS.mkldnn.matmul.fp32_precision,
    "CPU convolution": lambda: BACKENDS.mkldnn.conv.fp32_precision,
    "legacy matmul": lambda: BACKENDS.cuda.matmul.allow_tf32,
    "legacy precision": torch.get_float32_matmul_precision,
    "cuDNN": lambda: BACKENDS.cudnn.enabled,
}
FULL_PRECISION = dict(zip(READERS, ["ieee", "ieee", "ieee", False, "highest", False], strict=True))


def read_flags():
    """None where PyTorch refuses to read a legacy flag."""
    values = dict.fromkeys(READERS)
    for name, read in READERS.items():
        with contextlib.suppress(RuntimeError):
            values[name] = read()
    return values


def set_flags(legacy_precision="highest", values=ALL_INHERITED):
    torch.set_float32_matmul_precision(legacy_precision)
    for flag, value in zip(FLAGS, values, strict=True):
        set_fp32_precision(*flag, value)


@pytest.fixture(autouse=True)
def default_flags():
    yield
    set_flags()


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers")
    return build_huggingface_example("Informer", Sizes(), encoder_layers=1, decoder_layers=1)


@given(
    legacy_precision=st.sampled_from(["highest", "high", "medium"]),
    values=st.tuples(*[st.sampled_from(["none", "ieee", "tf32"])] * len(FLAGS)),
)
def test_flags_inherit_as_before(legacy_precision, values):
    def read_under_each_parent_value():
        readings = [read_flags()]
        for flag in PARENT_FLAGS:
            for value in ("tf32", "ieee"):
                set_fp32_precision(*flag, value)
                readings.append(read_flags())
        return readings

    set_flags(legacy_precision, values)
    expected = read_under_each_parent_value()
    set_flags(legacy_precision, values)
    with use_full_precision():
        assert read_flags() == FULL_PRECISION
    assert read_under_each_parent_value() == expected


def test_a_step_may_read_the_cudnn_flags_and_their_defaults_survive():
    """In a new process, since no assignment restores the default state of cuDNN's flags."""
    code = """
import torch
from tsfast.benchmarking.precision import use_full_precision

def read_under_ieee():
    torch.backends.fp32_precision = "ieee"
    value = torch.backends.cudnn.conv.fp32_precision
    torch.backends.fp32_precision = "none"
    return value, torch.backends.cudnn.conv.fp32_precision

expected = read_under_ieee()
with use_full_precision():
    assert torch.backends.cudnn.allow_tf32
assert read_under_ieee() == expected
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_the_difference_is_taken_without_tf32(example):
    BACKENDS.fp32_precision = "tf32"
    user_flags, step_flags = read_flags(), []

    def step(model):
        step_flags.append(read_flags())
        return example.forecast(model, example.inputs)

    assert tsfast.compare(example.model, step, repeats=1).max_difference < 1e-4
    assert step_flags == [FULL_PRECISION] * 2 + [user_flags] * 6
    BACKENDS.fp32_precision = "ieee"
    assert BACKENDS.cuda.matmul.fp32_precision == "ieee"


def test_a_step_that_raises_leaves_the_flags_unchanged(example):
    torch.set_float32_matmul_precision("high")
    expected = read_flags()
    with pytest.raises(TypeError, match="must return a tensor"):
        tsfast.compare(example.model, lambda model: None)
    assert read_flags() == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_peak_memory_includes_the_pool_of_a_graph_that_is_captured_during_the_warm_up():
    device, graph, call_count, temporary_bytes = torch.device("cuda"), torch.cuda.CUDAGraph(), 0, 64 << 20

    def allocate_temporary():
        torch.ones(temporary_bytes, dtype=torch.uint8, device=device)

    def call():
        nonlocal call_count
        call_count += 1
        if call_count <= 2:
            return allocate_temporary()
        if call_count == 3:
            with torch.cuda.graph(graph):
                allocate_temporary()
        return graph.replay()

    graph_bytes = memory.warm_up(call, device)
    assert graph_bytes + memory.measure_peak_bytes(call, device) == pytest.approx(temporary_bytes, rel=0.1)
