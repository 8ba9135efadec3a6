"""The kernels of the fused layer ops, each against its reference in float64 with the same dropout masks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.support import (
    DEVICE,
    apply_layout,
    assert_matches,
    dtypes,
    each_dtype,
    each_layout,
    layouts,
    randn,
    seeds,
    spread_beyond_int32,
)
from tsfast.backends.reference import feed_forward, norm, pooling, projection
from tsfast_kernels import layers as kernels
from tsfast_kernels.common.device import get_hardware
from tsfast_kernels.layers import parameter_grads

FP32 = torch.float32


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def draw_seed(dropout_p):
    return torch.randint(1 << 62, ()).to(DEVICE) if dropout_p else None


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def as_tuple(x):
    return x if isinstance(x, tuple) else (x,)


def get_op_name(reference_function):
    return "narrow_convolution" if reference_function is projection.project else reference_function.__name__


def check_kernel(reference_function, *arguments, layout="contiguous", constants=(), matmul_count=1, arrange=None):
    """Results and gradients. Each further product in a row rounds its operands, which adds to the error allowed."""
    name, dtype = get_op_name(reference_function), arguments[0].dtype
    trained = [i for i, x in enumerate(arguments) if is_float(x) and i not in constants]
    exact = [x.double().requires_grad_(i in trained) if is_float(x) else x for i, x in enumerate(arguments)]
    expected = as_tuple(reference_function(*exact))
    upstream = [randn(*x.shape, dtype=dtype) for x in expected]
    expected_grads = torch.autograd.grad(expected, [exact[i] for i in trained], [x.double() for x in upstream])

    arrange = arrange or (lambda x: apply_layout(x, layout))
    given = [arrange(x).requires_grad_(i in trained) if is_float(x) else x for i, x in enumerate(arguments)]
    upstream = tuple(map(arrange, upstream))
    with torch.no_grad():
        result, saved_tensors = getattr(kernels, name)(*given)
        needs_input_grad = tuple(i in trained for i in range(len(given)))
        grads = getattr(kernels, f"{name}_backward")(
            upstream if len(upstream) > 1 else upstream[0], saved_tensors, needs_input_grad, *given
        )

    def assert_close(actual, expected_value):
        scale = matmul_count * max(expected_value.nan_to_num(0, 0, 0).abs().max().item(), 1)
        assert_matches(actual.contiguous(), expected_value.detach(), dtype, scale)

    for actual, expected_value in zip(as_tuple(result), expected, strict=True):
        assert_close(actual, expected_value)
    for i, expected_value in zip(trained, expected_grads, strict=True):
        assert_close(grads[i].to(dtype), expected_value)


def create_norm_args(channels, dtype, bias=True):
    return 1 + randn(channels, dtype=dtype) / 4, randn(channels, dtype=dtype) if bias else None, 1e-5


def create_residual_norm_case(shape=(2, 9, 20), dtype=FP32, dropout_p=0.25, bias=True):
    series = (randn(*shape, dtype=dtype) for _ in range(2))
    update_bias = randn(shape[2], dtype=dtype) if bias else None
    return (
        norm.residual_norm,
        *series,
        update_bias,
        *create_norm_args(shape[2], dtype, bias),
        dropout_p,
        draw_seed(dropout_p),
    )


def create_seasonal_norm_case(shape=(2, 9, 20), dtype=FP32, bias=True):
    return norm.seasonal_norm, randn(*shape, dtype=dtype), *create_norm_args(shape[2], dtype, bias)


def create_activate_case(shape=(2, 9, 20), dtype=FP32, dropout_p=0.25, bias=True, activation="gelu"):
    bias = randn(shape[2], dtype=dtype) if bias else None
    return feed_forward.activate, randn(*shape, dtype=dtype), bias, activation, dropout_p, draw_seed(dropout_p)


def create_feed_forward_block_case(
    shape=(2, 9, 20), dtype=FP32, dropout_p=0.25, bias=True, activation="gelu", hidden=6, has_norm=True
):
    def create_affine(outputs, inputs):
        return randn(outputs, inputs, 1, dtype=dtype) / inputs**0.5, randn(outputs, dtype=dtype) if bias else None

    weights = *create_affine(hidden, shape[2]), *create_affine(shape[2], hidden)
    norm_args = create_norm_args(shape[2], dtype, bias) if has_norm else (None, None, 0.0)
    x = randn(*shape, dtype=dtype)
    return (
        feed_forward.feed_forward_block,
        x,
        *weights,
        activation,
        dropout_p / 2,
        dropout_p,
        *norm_args,
        draw_seed(dropout_p),
    )


def create_batch_norm_elu_max_pool_case(shape=(2, 9, 20), dtype=FP32, training=True):
    x, channels = randn(*shape, dtype=dtype), shape[2]
    variance, mean = torch.var_mean(x.float() if training else randn(3, 3, channels), (0, 1), correction=0)
    return pooling.batch_norm_elu_max_pool, x, mean, variance, *randn(2, channels, dtype=dtype), 1e-5, training


def create_embed_case(shape=(2, 9, 20), dtype=FP32, dropout_p=0.25, bias=True, inputs=3, others=True, padding=1):
    batch, length, channels = shape
    x, weight = randn(batch, length, inputs, dtype=dtype), randn(channels, inputs, 2 * padding + 1, dtype=dtype)
    others = (randn(1, length, channels, dtype=dtype), randn(*shape, dtype=dtype)) if others else (None, None)
    bias = randn(channels, dtype=dtype) if bias else None
    return projection.embed, x, weight, bias, *others, padding, dropout_p, draw_seed(dropout_p)


def create_compose_case(shape=(2, 9, 20), dtype=FP32, bias=True):
    height, depth, width = shape
    shift, unused_parameter = (randn(size, dtype=dtype) if bias else None for size in (height, depth))
    maps = randn(height, depth, dtype=dtype), randn(depth, width, dtype=dtype), randn(depth, dtype=dtype)
    return projection.compose, *maps, shift, unused_parameter, 0.75


def create_project_together_case(shape=(2, 9, 20), dtype=FP32):
    parameters = (randn(*size, dtype=dtype) for width in (4, 7) for size in ((width, shape[2]), (width,)))
    return projection.project_together, randn(*shape, dtype=dtype), *parameters


def create_pad_circular_case(shape=(2, 9, 20), dtype=FP32, padding=2):
    return projection.pad_circular, randn(*shape, dtype=dtype), min(padding, shape[1])


def create_layer_norm_case(shape=(2, 9, 20), dtype=FP32):
    return norm.layer_norm, randn(*shape, dtype=dtype), *create_norm_args(shape[2], dtype)


def create_narrow_convolution_case(shape=(2, 9, 20), dtype=FP32, bias=True, outputs=2, padding=1):
    weight = randn(outputs, shape[2], 2 * padding + 1, dtype=dtype) / shape[2] ** 0.5
    return (
        projection.project,
        randn(*shape, dtype=dtype),
        weight,
        randn(outputs, dtype=dtype) if bias else None,
        padding,
    )


OPTIONS = {
    create_batch_norm_elu_max_pool_case: {"constants": (1, 2)},
    create_embed_case: {"constants": (0, 3)},
    create_feed_forward_block_case: {"matmul_count": 2},
}
CASES = [
    create_residual_norm_case,
    create_seasonal_norm_case,
    create_activate_case,
    create_feed_forward_block_case,
    create_batch_norm_elu_max_pool_case,
    create_embed_case,
    create_compose_case,
]
CASES += [
    create_project_together_case,
    create_pad_circular_case,
    create_layer_norm_case,
    create_narrow_convolution_case,
]
each_case = pytest.mark.parametrize("create_case", CASES)


def check_case(create_case, layout="contiguous", arrange=None, **case):
    check_kernel(*create_case(**case), layout=layout, arrange=arrange, **OPTIONS.get(create_case, {}))


@each_case
@each_dtype
def test_each_dtype(create_case, dtype):
    check_case(create_case, dtype=dtype)


@each_case
@each_layout
def test_strides(create_case, layout):
    check_case(create_case, layout, shape=(2, 5, 6))


@each_case
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 24, 128), (1, 70, 7)], ids=str)
def test_shapes_with_few_programs(create_case, shape, override):
    override("get_resident_rows_per_program", 1024)
    override("get_seasonal_norm_split", 1024)
    check_case(create_case, shape=shape)


@pytest.mark.parametrize(
    "create_case", [create_case for create_case in CASES if create_case is not create_feed_forward_block_case]
)
def test_several_programs_and_channel_blocks(create_case):
    check_case(create_case, shape=(2, 35, 150))


@pytest.mark.parametrize(
    "create_case",
    [
        create_residual_norm_case,
        create_seasonal_norm_case,
        create_activate_case,
        create_feed_forward_block_case,
        create_batch_norm_elu_max_pool_case,
        create_pad_circular_case,
    ],
)
@pytest.mark.parametrize("axis", [0, 2])
def test_offsets_beyond_32_bits(create_case, axis):
    shape = (3, 1, 5)  # of one step, so that the rows are a view
    check_case(
        create_case,
        shape=shape,
        dtype=torch.float16,
        arrange=lambda x: spread_beyond_int32(x, axis) if x.shape == shape else x,
    )


@pytest.mark.parametrize(
    "create_case", [create_residual_norm_case, create_activate_case, create_feed_forward_block_case, create_embed_case]
)
@pytest.mark.parametrize(("dropout_p", "bias"), [(0.0, False), (1.0, True)])
def test_no_dropout_or_bias_and_full_dropout(create_case, dropout_p, bias):
    check_case(create_case, dropout_p=dropout_p, bias=bias)


@pytest.mark.parametrize(
    ("create_case", "case"),
    [
        (create_seasonal_norm_case, {"bias": False}),
        (create_compose_case, {"bias": False, "shape": (40, 70, 33)}),
        (create_activate_case, {"activation": "relu"}),
        (create_feed_forward_block_case, {"activation": "relu", "has_norm": False, "bias": False}),
        (create_feed_forward_block_case, {"shape": (3, 30, 128), "hidden": 32, "dtype": torch.float16}),
        (create_feed_forward_block_case, {"shape": (1, 9, 32), "hidden": 64}),
        (create_batch_norm_elu_max_pool_case, {"training": False}),
        (create_batch_norm_elu_max_pool_case, {"shape": (2, 8, 3)}),
        (create_embed_case, {"others": False, "inputs": 1}),
        (create_embed_case, {"inputs": 21}),  # the longest patch
        (create_embed_case, {"inputs": 5, "shape": (2, 2, 4), "padding": 2}),
        (create_embed_case, {"inputs": 16, "padding": 0}),  # the 1 for the bias opens a further block
        (create_pad_circular_case, {"shape": (2, 2, 3)}),
        (create_narrow_convolution_case, {"outputs": 21, "shape": (2, 9, 70), "bias": False}),  # the longest patch
        (create_narrow_convolution_case, {"outputs": 1, "shape": (3, 2, 8), "padding": 2}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_variants(create_case, case):
    check_case(create_case, **case)


@each_case
def test_nan_goes_where_the_reference_takes_it(create_case):
    reference_function, x, *rest = create_case(
        **{"training": False} if create_case is create_batch_norm_elu_max_pool_case else {}
    )
    x[(1, 4, 2)[: x.dim()]] = torch.nan
    exact = [part.double() if is_float(part) else part for part in (x, *rest)]
    results = as_tuple(getattr(kernels, get_op_name(reference_function))(x, *rest)[0])
    for actual, expected in zip(results, as_tuple(reference_function(*exact)), strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())
        assert 0 < actual.isnan().sum() < actual.numel()


@pytest.mark.parametrize("create_case", [create_residual_norm_case, create_seasonal_norm_case])
def test_norms_far_from_zero(create_case):
    reference_function, x, *rest = create_case()
    x = x + 1000
    expected = reference_function(*(part.double() if is_float(part) else part for part in (x, *rest)))
    error = getattr(kernels, get_op_name(reference_function))(x, *rest)[0] - expected
    assert error.abs().max() < 8 * 1000 * torch.finfo(FP32).eps


def test_equal_values_pass_the_gradient_to_the_first_of_a_window():
    reference_function, x, *rest = create_batch_norm_elu_max_pool_case(training=False)
    check_kernel(reference_function, x.sign(), *rest, constants=(1, 2))


@pytest.mark.parametrize("convolution", [False, True])
@pytest.mark.parametrize("switch", ["cudnn", "matmul"])
def test_a_block_follows_the_tf32_switch_of_what_it_replaces_without_bias(switch, convolution, request):
    x, first, second = randn(1, 64, 32).abs(), randn(16, 32, 1).abs(), randn(32, 16, 1).abs()
    if not get_hardware(x.get_device()).has_tf32:
        pytest.skip("this GPU has no TF32")
    weights = (first, None, second, None) if convolution else (first[..., 0], None, second[..., 0], None)
    arguments = (x, *weights, "relu", 0.0, 0.0, None, None, 0.0, None)
    accurate, _ = kernels.feed_forward_block(*arguments)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if switch == "matmul" else "highest")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=switch == "cudnn"):
        errors = kernels.feed_forward_block(*arguments)[0] / accurate - 1
    assert (errors.abs().max() > 1e-5) == (convolution == (switch == "cudnn"))
    assert errors.mean().abs() < 1e-4  # operands that are cut, and not rounded, lose 1.4e-3


@pytest.mark.parametrize(("shape", "output_count"), [((3, 15, 16), 32), ((1, 70, 144), 160)])
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_parameter_gradients_in_one_pass(shape, output_count, layout, monkeypatch):
    monkeypatch.setattr(parameter_grads, "MIN_CHANNELS", 1)
    monkeypatch.setattr(parameter_grads, "MIN_ROWS", 1)
    monkeypatch.setattr(parameter_grads, "_ARCHITECTURES", [get_hardware(randn(1).get_device()).arch])
    x, weight, bias = randn(*shape), randn(output_count, shape[2]) / 8, randn(output_count)
    assert kernels.supports_linear(x, weight.requires_grad_(), bias.requires_grad_())
    check_kernel(torch.nn.functional.linear, x, weight.detach(), bias.detach(), layout=layout)


def test_gradients_that_lie_side_by_side_are_not_copied():
    _, *arguments = create_project_together_case()
    _, saved_tensors = kernels.project_together(*arguments)
    blocks = randn(2, 9, 11).split([4, 7], 2)
    with torch.profiler.profile() as profile:
        packed = kernels.project_together_backward(blocks, saved_tensors, (True,) * 5, *arguments)
    assert "aten::cat" not in {event.name for event in profile.events()}
    swapped = torch.cat(blocks[::-1], 2).split([7, 4], 2)[::-1]
    torch.testing.assert_close(
        kernels.project_together_backward(swapped, saved_tensors, (True,) * 5, *arguments), packed
    )


@each_case
def test_results_repeat_bit_for_bit(create_case):
    reference_function, *arguments = create_case(shape=(64, 96, 128) if DEVICE.type == "cuda" else (2, 5, 6))

    def run_passes():
        result, saved_tensors = getattr(kernels, get_op_name(reference_function))(*arguments)
        backward = getattr(kernels, f"{get_op_name(reference_function)}_backward")
        return result, backward(result, saved_tensors, (True,) * len(arguments), *arguments)

    torch.testing.assert_close(run_passes(), run_passes(), rtol=0, atol=0)


@settings(max_examples=40)
@given(st.sampled_from(CASES), st.integers(1, 3), st.integers(3, 40), st.integers(4, 70), dtypes, layouts, seeds)
def test_any_case(create_case, batch, length, channels, dtype, layout, seed):
    torch.manual_seed(seed)
    check_case(create_case, layout, shape=(batch, length, channels), dtype=dtype)
