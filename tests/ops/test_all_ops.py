"""Every op in `OPS`, on the arguments that it gets in `workloads`. A new op needs a workload that reaches it."""

import functools

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tsfast
from tests.accuracy import (
    assert_as_accurate,
    assert_close,
    assert_gradients_close,
    get_level_exponents,
    get_parameter_gradients,
)
from tests.ops.workloads import WORKLOADS, Workload, copy_arguments, create_inputs, record_calls
from tsfast.ops.definition import OPS

MATMULS = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")]
SMALL_INPUTS, LARGE_INPUTS = ("pytorch", "small inputs"), ("pytorch", "large inputs")
KERNELS = ("triton", "small inputs")
each_op = pytest.mark.parametrize("name", list(OPS))


def with_dropout_mask(op, backend, args):
    """`args` for the reference, with the mask or seed that `compute_results` draws on `backend`."""
    implementation = None if backend == "reference" else op.find_implementation(backend, args)
    if implementation is None or implementation.draw_mask is None:
        return args
    torch.manual_seed(1)
    return *args[:-1], implementation.draw_mask(*args)


def compute_results(op, backend, args, dtype=None):
    """The op's selected indices, its other results, and its gradients, each by name."""
    args = copy_arguments(args, dtype)
    torch.manual_seed(1)
    outputs = {f"result {i}": x for i, x in enumerate(tree_leaves(op.run_on(backend, *args))) if x is not None}
    indices = {name: x.sort().values for name, x in outputs.items() if not x.is_floating_point()}
    values = {name: x for name, x in outputs.items() if name not in indices}
    leaves = {f"gradient {i}": x for i, x in enumerate(tree_leaves(args)) if isinstance(x, Tensor) and x.requires_grad}
    if not leaves:
        return indices, values, {}
    generator = torch.Generator().manual_seed(2)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in values.values())
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return indices, values, dict(zip(leaves, gradients, strict=True))


def compute_reference_results(op, backend, args, dtype=None):
    return compute_results(op, "reference", with_dropout_mask(op, backend, args), dtype)


@functools.cache
def record_all_calls(backend, device, code_path, level):
    """`code_path` only separates the cache's entries. The kernels run the same code with and without dropout."""
    dropouts = {"reference": [0.0], "pytorch": [0.0, 0.25], "triton": [0.25]}[backend]
    recordings = [record_calls(backend, device, dropout, level) for dropout in dropouts]
    return {name: [args for recording in recordings for args in recording[name]] for name in OPS}


@pytest.fixture
def get_calls(backend, device, each_code_path, request, monkeypatch):
    """`get_calls(name, level)`: the arguments of that op's calls on this backend."""
    if backend == "triton":
        for threshold in ("MIN_CHANNELS", "MIN_ROWS"):
            monkeypatch.setattr(f"tsfast_kernels.layers.parameter_grads.{threshold}", 1)
    code_path = request.node.callspec.params["each_code_path"]
    return lambda name, level=None: record_all_calls(backend, device, code_path, level)[name]


def parametrize_code_paths(*code_paths):
    return pytest.mark.parametrize(("backend", "each_code_path"), code_paths, indirect=True)


@parametrize_code_paths(LARGE_INPUTS, KERNELS)
@each_op
def test_a_workload_reaches_the_hand_written_passes(backend, get_calls, name):
    op = OPS[name]
    is_reached = any(op.find_implementation(backend, args) for args in get_calls(name))
    assert is_reached == (op.get_implementation(backend) is not None)


@parametrize_code_paths(("reference", "small inputs"), SMALL_INPUTS, LARGE_INPUTS, KERNELS)
@each_op
def test_op_matches_its_reference(backend, get_calls, name):
    op = OPS[name]
    for args in get_calls(name):
        indices, values, gradients = compute_results(op, backend, args)
        expected = compute_reference_results(op, backend, args, torch.float64)
        torch.testing.assert_close(indices, expected[0])
        assert values.keys() == expected[1].keys()
        for result_name, value in expected[1].items():
            assert_close(values[result_name], value, result_name)
        if gradients:
            assert_gradients_close(gradients, expected[2])


@parametrize_code_paths(SMALL_INPUTS, LARGE_INPUTS, KERNELS)
@each_op
def test_op_is_as_accurate_as_its_reference_at_any_level(backend, device, get_calls, name):
    op = OPS[name]
    for exponent in get_level_exponents(backend, device):
        for index, args in enumerate(get_calls(name, 10.0**exponent)):
            context = f"call {index} at level 1e{exponent},"
            actual, baseline = compute_results(op, backend, args), compute_reference_results(op, backend, args)
            exact = compute_reference_results(op, backend, args, torch.float64)
            torch.testing.assert_close(actual[0], exact[0], msg=f"{context} the selection differs")
            assert_as_accurate(actual[1], baseline[1], exact[1], context)
            assert_as_accurate(actual[2], baseline[2], exact[2], context)


@parametrize_code_paths(LARGE_INPUTS, KERNELS)
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.schema is not None])
def test_registered_operator_passes_opcheck(backend, get_calls, name):
    if OPS[name].get_implementation(backend) is None:
        pytest.skip(f"{name} has no kernel")
    operator, args = getattr(torch.ops.tsfast, name).default, copy_arguments(get_calls(name)[-1])
    # Tracing does not depend on the backend, so the kernels only need to agree with the schema and the fake outputs.
    options = {"test_utils": ("test_schema", "test_faketensor")} if backend == "triton" else {}
    results = torch.library.opcheck(operator, args, **options)
    assert set(results.values()) == {"SUCCESS"}


def assert_checkpointing_preserves_gradients(workload, inputs):
    context_fn = functools.partial(create_selective_checkpoint_contexts, MATMULS)
    gradients = []
    for run in (workload, functools.partial(checkpoint, workload, use_reentrant=False, context_fn=context_fn)):
        leaves = copy_arguments(inputs)
        workload.zero_grad()
        torch.manual_seed(1)
        sum((x * torch.randn_like(x)).sum() for x in run(*leaves)).backward()
        input_gradients = {f"input {i}": x.grad for i, x in enumerate(leaves) if x.grad is not None}
        gradients.append(input_gradients | get_parameter_gradients(workload))
    assert_gradients_close(*gradients, tolerance=1e-6)


@parametrize_code_paths(SMALL_INPUTS, LARGE_INPUTS, KERNELS)
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.usefixtures("get_calls")  # for its thresholds
def test_checkpointing_that_saves_matmuls_preserves_gradients(device, each_code_path, name):
    assert_checkpointing_preserves_gradients(WORKLOADS[name](0.25).to(device), create_inputs(device))


def test_checkpointing_preserves_the_selection_of_the_shared_measure():
    workload = Workload(lambda q, k, v: tsfast.ops.prob_attention(q, k, v, measure="shared"))
    assert_checkpointing_preserves_gradients(workload, torch.randn(3, 64, 96, 4, 16, requires_grad=True).unbind())
