"""The harness must catch injected bugs, or a test that passes under it proves nothing."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError, OutOfResources

from tests.harness.driver import use_fake_gpu
from tests.harness.resources import compile_and_inspect

needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="the bugs are injected for the interpreter")


@triton.jit
def copy_kernel(x, out, BUG: tl.constexpr):
    lanes = tl.arange(0, 8)
    indices = tl.program_id(0) * 8 + lanes
    values = tl.load(x + indices)
    if BUG == "discarded load beyond the end":
        tl.load(x + indices + 1)
    if BUG == "store before the start":
        indices -= 1
    if BUG == "two programs write one element":
        indices = lanes
    if BUG == "two lanes write one element":
        indices = indices // 2 * 2
    if BUG == "read of the previous program's result":
        values += tl.load(out + indices - 8, indices >= 8, other=0)
    if BUG == "read of the next program's result":
        values += tl.load(out + indices + 8, indices < 8, other=0)
    if BUG == "masked load without other":
        values = tl.load(x + indices, lanes < 7)
    if BUG == "atomic":
        tl.atomic_add(x + indices, values)
    tl.store(out + indices, values, lanes < (7 if BUG == "element never written" else 8))
    if BUG == "reload without a barrier":
        tl.load(out + indices)
    if BUG == "overwrite without a barrier":
        tl.store(out + indices, values)
    tl.debug_barrier()
    tl.load(out + indices, lanes < 7)


@triton.jit
def matmul_kernel(a, b, out, SIZE: tl.constexpr, PRECISION: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    left = tl.load(a + offsets)
    tl.store(out + offsets, tl.dot(left + left, tl.load(b + offsets), input_precision=PRECISION))


@triton.jit
def normalize_kernel(x):
    offsets = x + tl.arange(0, 2048)
    values = tl.load(offsets)
    tl.store(offsets, values / tl.sum(values))


def run_copy(bug, x=None):
    out = torch.empty(16)
    copy_kernel[(2,)](torch.arange(16.0) if x is None else x, out, bug)
    return out


@needs_interpreter
def test_a_correct_kernel_passes():
    assert torch.equal(run_copy("none"), torch.arange(16.0))


@needs_interpreter
@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("discarded load beyond the end", "load out of bounds"),
        ("store before the start", "store out of bounds"),
        ("two programs write one element", "between programs: store after a store"),
        ("two lanes write one element", "names an address twice"),
        ("read of the previous program's result", "between programs: load after a store"),
        ("read of the next program's result", "between programs: store after a load"),
        ("reload without a barrier", "within a program: load after a store"),
        ("overwrite without a barrier", "within a program: store after a store"),
        ("atomic", "atomic update"),
    ],
)
def test_bad_accesses_are_caught(bug, message):
    with pytest.raises(InterpreterError, match=message):
        run_copy(bug)


@needs_interpreter
def test_ignored_strides_are_caught():
    with pytest.raises(InterpreterError, match="outside the view"):
        run_copy("none", torch.zeros(32)[::2])


@needs_interpreter
@pytest.mark.parametrize("bug", ["masked load without other", "element never written"])
def test_undefined_values_are_nan(bug):
    assert run_copy(bug).isnan().nonzero().flatten().tolist() == [7, 15]


@needs_interpreter
def test_bf16_is_computed_and_rounded_as_on_a_gpu():
    a, b = torch.randint(-99, 99, (2, 16, 16)).bfloat16()
    out = torch.empty_like(a)
    matmul_kernel[(1,)](a, b, out, 16, "ieee")
    assert torch.equal(out, (2 * a.float() @ b.float()).bfloat16())


@needs_interpreter
@pytest.mark.parametrize(("precision", "expected"), [("tf32", 2.0), ("tf32x3", 2 + 2**-11)])
def test_tf32_drops_mantissa_bits(precision, expected):
    out = torch.empty(16, 16)
    matmul_kernel[(1,)](torch.eye(16), torch.full((16, 16), 1 + 2**-12), out, 16, precision)
    assert out.unique().tolist() == [expected]


def launch_with_oversized_grid():
    with use_fake_gpu("sm_90", build=False):
        normalize_kernel[(1, 65_536)](torch.empty(1, device="meta"))


def exceed_shared_memory():
    x = torch.empty(1, device="meta", dtype=torch.float16)
    with use_fake_gpu("sm_86"):
        matmul_kernel[(1,)](x, x, x, 256, "tf32", num_warps=32)


def launch_with_few_registers():
    normalize_kernel[(1,)](torch.empty(1, device="meta"), num_warps=1, maxnreg=32)


def test_an_illegal_grid_is_caught(offline):
    with pytest.raises(ValueError, match="illegal grid"):
        offline(launch_with_oversized_grid)


def test_too_much_shared_memory_is_caught(offline):
    with pytest.raises(OutOfResources, match="shared memory"):
        offline(exceed_shared_memory)


def test_spills_are_reported(offline):
    (report,) = offline(compile_and_inspect, "sm_90", launch_with_few_registers)
    assert (report.registers, report.widest_load) == (32, 16)
    assert report.spilled_bytes > 0
