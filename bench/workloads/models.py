"""Whole models and single layers of the hosts: stock, patched, or as `tsfast.models`."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tsfast
from bench.cases import Case
from tsfast.benchmarking.precision import use_full_precision
from tsfast.benchmarking.workload import DTYPES, VARIANTS, ParityError, Workload, require_close
from tsfast.testing import stock
from tsfast.testing.examples import Example, Sizes

_TOLERANCE = 1e-3

type Results = list[Tensor | None]  # the output, and then the gradients


def _build_layer_example(case: Case, sizes: Sizes) -> Example:
    """The first encoder layer of a model, or the attention layer in it."""
    architecture, layer_type = case.name.split("_")
    channel_count = case.heads * case.head_dim
    sizes = replace(sizes, pred_len=8, d_model=channel_count, n_heads=case.heads, d_ff=4 * channel_count)
    host = "nf" if stock.is_installed("neuralforecast") else "authors"
    model: Any = stock.build_example(f"{host}_{architecture}", sizes).model
    layer, inputs = model.encoder.attn_layers[0], {"x": torch.randn(case.batch, case.length, channel_count)}
    if layer_type == "encoder":
        return Example(layer, inputs, lambda layer, inputs: layer(inputs["x"])[0])
    return Example(layer.attention, inputs, lambda layer, inputs: layer(*[inputs["x"]] * 3, None)[0])


def build_example(case: Case, variant: str, dropout: float | None = None) -> Example:
    """Every variant gets the same weights and inputs. `dropout` defaults to the host's."""
    torch.manual_seed(0)
    d_model, head_count, d_ff = (16, 2, 32) if case.is_tiny else (None, None, None)
    sizes = Sizes(case.batch, case.length, min(48, case.length // 2), case.horizon, d_model, head_count, d_ff, dropout)
    example = _build_layer_example(case, sizes) if case.group == "layer" else stock.build_example(case.name, sizes)
    if variant == "models":
        model = stock.build_example(case.name.replace("authors", "models"), sizes).model
        model.load_state_dict(example.model.state_dict())
        return example._replace(model=model)
    if not VARIANTS[variant].is_stock and (skipped := tsfast.patch(example.model).skipped):
        raise RuntimeError(f"patch skipped modules: {skipped}")
    return example


def _build_run(
    case: Case, variant_name: str, example: Example, device: torch.device, updates_weights: bool
) -> Callable[..., Results]:
    """The forward pass, and in training the backward pass of the output's mean square."""
    variant, is_training = VARIANTS[variant_name], case.mode == "train"
    model = example.model.to(device).train(is_training)
    parameters = [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, 1e-4, fused=True)
    # On a CPU, Inductor's own dropout masks would slow the stock model down.
    model = variant.compile_module(
        model, {"fallback_random": True} if variant.is_stock and device.type == "cpu" else None
    )

    def run(*inputs: Tensor) -> Results:
        leaves = [x.detach().requires_grad_() for x in inputs] if case.group == "layer" and is_training else []
        if variant.compile_mode == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        autocast = contextlib.nullcontext() if case.dtype == "fp32" else torch.autocast(device.type, DTYPES[case.dtype])
        with torch.set_grad_enabled(is_training), autocast:
            output = example.forecast(model, dict(zip(example.inputs, leaves or inputs, strict=True)))
        if not is_training:
            return [output]
        output.float().square().mean().backward()
        gradients = [x.grad for x in parameters + leaves]
        if updates_weights:
            optimizer.step()
        optimizer.zero_grad()
        return [output.detach(), *gradients]

    return variant.bind_settings(run)


def _generate_inputs(example: Example, device: torch.device, seed: int) -> tuple[Tensor, ...]:
    """The example's inputs, rolled in time."""
    return tuple(x.roll(seed, 1).to(device) for x in example.inputs.values())


@functools.lru_cache(maxsize=4)
def _compute_exact_results(case: Case, variant_name: str, device: torch.device, seed: int) -> Results:
    """The results without dropout and TF32. On a GPU, patched models are warmed up first, so that they replay."""
    variant, example = VARIANTS[variant_name], build_example(case, variant_name, dropout=0.0)
    run = _build_run(case, variant_name, example, device, updates_weights=False)
    with contextlib.ExitStack() as stack:
        stack.enter_context(use_full_precision())
        if variant.compile_mode:  # compiled code then samples keys as eager code does
            stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        if device.type == "cuda" and variant.is_tsfast and variant.cuda_graphs is None:
            for _ in range(variant.warmup_call_count):
                run(*_generate_inputs(example, device, seed + 1))
        torch.manual_seed(seed)
        return run(*_generate_inputs(example, device, seed))


def _compare_with_stock(case: Case, variant: str, device: torch.device, seed: int) -> float:
    """At the timed batch size, since code paths depend on it."""
    case = replace(case, dtype="fp32")
    expected_output, *expected_gradients = _compute_exact_results(case, "stock", device, seed)
    actual_output, *actual_gradients = _compute_exact_results(case, variant, device, seed)
    actual, expected = [actual_output], [expected_output]
    pairs = [
        (torch.zeros_like(expected_gradient) if gradient is None else gradient, expected_gradient)
        for gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True)
        if expected_gradient is not None
    ]
    if pairs:  # compared as one vector, since some gradients are zero in theory and rounding noise in practice
        actual.append(torch.cat([gradient.flatten() for gradient, _ in pairs]))
        expected.append(torch.cat([expected_gradient.flatten() for _, expected_gradient in pairs]))
    return require_close(actual, expected, _TOLERANCE)


def build_workload(case: Case, variant: str, device: torch.device) -> Workload:
    """A whole model's training step includes fused Adam."""
    example = build_example(case, variant)
    run = _build_run(case, variant, example, device, updates_weights=case.group != "layer")
    is_tsfast = VARIANTS[variant].is_tsfast

    def check_parity() -> float | None:
        if not is_tsfast:
            return None
        try:
            return _compare_with_stock(case, variant, device, seed=0)
        except ParityError:  # a near-tie in a selection affects one input, and a fault affects all
            return _compare_with_stock(case, variant, device, seed=1)

    return Workload(
        run,
        functools.partial(_generate_inputs, example, device),
        check_parity,
        warmup_call_count=VARIANTS[variant].warmup_call_count,
        model=example.model if is_tsfast else None,
    )
