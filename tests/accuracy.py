"""Tolerances, and comparisons of results and gradients."""

import torch

# Relative to the largest expected value: a few roundings of the dtype, and for fp32 those of a long sum.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def _as_cpu_double(x):
    return x.detach().cpu().to(torch.promote_types(x.dtype, torch.float64))  # FEDformer has complex weights


def assert_close(actual, expected, name="result", tolerance=None, floor=1e-3):
    """`floor` is the scale for tensors that are zero in theory and rounding noise in practice."""
    assert actual.shape == expected.shape, name
    bound = (tolerance or TOLERANCE[actual.dtype]) * max(expected.abs().max().item(), floor)
    error = (_as_cpu_double(actual) - _as_cpu_double(expected)).abs().max().item()
    assert error <= bound, f"{name}: largest error {error:.3g} exceeds {bound:.3g}"


def assert_matches_formula(function, reference, *inputs):
    """Compare the outputs and input gradients of `function` with those of `reference` on float64 copies."""

    def compute_results(run, leaves):
        outputs = run(*(x.requires_grad_() for x in leaves))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        generator = torch.Generator().manual_seed(1)
        grad_outputs = [torch.randn(output.shape, generator=generator).bfloat16().to(output) for output in outputs]
        return *outputs, *torch.autograd.grad(outputs, leaves, grad_outputs)

    actual = compute_results(function, [x.detach() for x in inputs])
    expected = compute_results(reference, [x.detach().double() for x in inputs])
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, f"result {index}", TOLERANCE[inputs[0].dtype], floor=1.0)


def assert_gradients_close(actual, expected, tolerance=1e-4):
    """Compare gradients by name. Some biases cancel, so each scale is at least a hundredth of the largest one."""
    assert actual.keys() == expected.keys()
    floor = max(grad.abs().max().item() for grad in expected.values()) / 100
    for name, grad in expected.items():
        assert_close(actual[name], grad, name, tolerance, floor)


def assert_as_accurate(actual, baseline, exact, context=""):
    """Each tensor of `actual` is within 10x of the distance of `baseline` from `exact`, or within 1e-4 of `exact`.

    All three map names to tensors. Distances are Euclidean. As in `assert_gradients_close`, 1e-4 is relative to a
    tensor's own norm, or to a hundredth of the largest norm.
    """
    assert actual.keys() == exact.keys()
    exact = {name: _as_cpu_double(x) for name, x in exact.items()}
    floor = max((x.norm().item() for x in exact.values()), default=0) / 100
    for name, x in exact.items():
        assert actual[name].shape == x.shape, name
        error, baseline_error = ((_as_cpu_double(results[name]) - x).norm().item() for results in (actual, baseline))
        scale = max(x.norm().item(), floor)
        assert error <= max(10 * baseline_error, 1e-4 * scale), (
            f"{context} {name}: error {error:.3g} at scale {scale:.3g}, where the baseline has {baseline_error:.3g}"
        )


def get_level_exponents(backend, device):
    """Powers of ten for the level of the inputs. Triton's interpreter is slow, so it gets the hardest one only."""
    return (8,) if backend == "triton" and device.type == "cpu" else range(-6, 9)


def generate_series(shape, level):
    """Unscaled data, such as loads or prices."""
    return level * (1 + 0.3 * torch.randn(shape))


def get_parameter_gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}
