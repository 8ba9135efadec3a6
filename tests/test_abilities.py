"""Things that people do to models. Whatever works on a stock model gives the same numbers on the patched one."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from functorch.compile import aot_function, nop
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import tsfast
from tests.accuracy import assert_close
from tests.hosts.support import create_patched_copy, load_checkout_example
from tsfast.testing.examples import Example, Sizes, build_huggingface_example, build_neuralforecast_example

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SIZES = Sizes(batch=3, seq_len=20, label_len=10, pred_len=6, d_model=8, d_ff=12)
ONE_LAYER = {"encoder_layers": 1, "decoder_layers": 1}
NO_LAYERDROP = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
EVERY_QUERY = 100  # a factor at which the key sample, which other runtimes draw for themselves, changes nothing


def build_own_example(name, sizes, **options):
    model = getattr(tsfast.models, name)(2, 2, 2, 20, 10, 6, d_model=8, n_heads=2, d_ff=12, dropout=0.0, **options)
    inputs = {"x": torch.randn(3, 20, 2), "marks": torch.rand(3, 20, 4)}
    return Example(model, inputs, lambda model, inputs: model(*inputs.values(), *(x[:, :16] for x in inputs.values())))


MODELS = {
    "neuralforecast-Informer": partial(build_neuralforecast_example, "Informer", factor=EVERY_QUERY),
    "neuralforecast-Autoformer": partial(build_neuralforecast_example, "Autoformer", encoder_layers=1),
    "neuralforecast-DLinear": partial(build_neuralforecast_example, "DLinear"),
    "transformers-Informer": partial(
        build_huggingface_example, "Informer", sampling_factor=EVERY_QUERY, **ONE_LAYER, **NO_LAYERDROP
    ),
    "transformers-Autoformer": partial(build_huggingface_example, "Autoformer", **ONE_LAYER, **NO_LAYERDROP),
    "Informer2020-Informer": partial(load_checkout_example, "Informer2020", "Informer", factor=EVERY_QUERY),
    "Autoformer-Autoformer": partial(load_checkout_example, "Autoformer", "Autoformer", e_layers=1),
    "tsfast-Informer": partial(build_own_example, "Informer", factor=1),
    "tsfast-Autoformer": partial(build_own_example, "Autoformer", e_layers=1),
}


class Forecaster(nn.Module):
    """A host's model as a function of tensors. The first of them is the series."""

    def __init__(self, example):
        super().__init__()
        self.model, self.names, self.forecast = example.model, list(example.inputs), example.forecast

    def forward(self, *inputs):
        return self.forecast(self.model, dict(zip(self.names, inputs, strict=True)))


def compute_loss(out):
    return (out * torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape).sin()).square().sum()


def bind_other_inputs(model, inputs):
    return lambda x: model(x, *inputs[1:])


def compute_parameter_gradient(model, loss, **options):
    grads = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True, **options)
    return torch.cat([grad.flatten() for grad in grads if grad is not None])


def compute_gradient_penalty(model, inputs):
    x = inputs[0].clone().requires_grad_()
    (grad,) = torch.autograd.grad(compute_loss(model.train()(x, *inputs[1:])), x, create_graph=True)
    return compute_parameter_gradient(model, grad.square().sum())


def compute_hessian_vector_product(model, inputs):
    grad = compute_parameter_gradient(model, compute_loss(model.train()(*inputs)), create_graph=True)
    return compute_parameter_gradient(model, compute_loss(grad))


def run_forward_mode(model, inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(inputs[0], inputs[0].cos()), *inputs[1:])).tangent


def run_func_grad(model, inputs):
    return torch.func.grad(lambda x: compute_loss(model(x, *inputs[1:])))(inputs[0])


def run_func_jacrev(model, inputs):
    return torch.func.jacrev(bind_other_inputs(model, inputs))(inputs[0])


def run_func_jvp(model, inputs):
    return torch.func.jvp(bind_other_inputs(model, inputs), (inputs[0],), (inputs[0].cos(),))[1]


def compute_per_sample_gradients(model, inputs):
    def compute_sample_loss(parameters, *sample):
        return compute_loss(torch.func.functional_call(model, parameters, tuple(x[None] for x in sample)))

    compute_gradients = torch.vmap(
        torch.func.grad(compute_sample_loss), in_dims=(None, *[0] * len(inputs)), randomness="same"
    )
    return torch.cat(
        [grad.flatten(1) for grad in compute_gradients(dict(model.named_parameters()), *inputs).values()], 1
    )


def compute_vectorized_jacobian(model, inputs):
    return torch.autograd.functional.jacobian(bind_other_inputs(model, inputs), inputs[0], vectorize=True)


def vmap_over_a_backward_pass(model, inputs):
    x = inputs[0].clone().requires_grad_()
    out = model(x, *inputs[1:])
    return torch.vmap(lambda grad: torch.autograd.grad(out, x, grad)[0])(torch.stack([out.sin(), out.cos()]).detach())


def trace_with_make_fx(model, inputs):
    return make_fx(model)(*inputs)(*(x.flip(0) for x in inputs))


def trace_with_aot_function(model, inputs):
    def call_with_parameters(state, *inputs):
        return torch.func.functional_call(model, state, inputs)

    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    return compute_parameter_gradient(model, compute_loss(aot_function(call_with_parameters, nop)(state, *inputs)))


def edit_outputs_in_hooks(model, inputs):
    def halve_output(module, arguments, out):
        (out[0] if isinstance(out, tuple) else out).mul_(0.5)

    for module in model.modules():
        if type(module).__name__.endswith(("Attention", "Correlation", "Layer")):
            module.register_forward_hook(halve_output)
    return compute_parameter_gradient(model, compute_loss(model(*inputs)))


def use_sparse_weights(model, inputs):
    for module in model.modules():
        if type(module) is nn.Linear and module.in_features == module.out_features:
            module.weight = nn.Parameter(module.weight.detach().relu().to_sparse_csr(), requires_grad=False)
    return model(*inputs)


def disable_saved_tensor_hooks(model, inputs):
    with torch.autograd.graph.disable_saved_tensors_hooks("switched off"):
        return compute_parameter_gradient(model, compute_loss(model.train()(*inputs)))


def offload_activations(model, inputs):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        return compute_parameter_gradient(model, compute_loss(model.train()(*inputs)))


def run_with_checkpointing(model, inputs):
    return compute_parameter_gradient(model, compute_loss(checkpoint(model, *inputs, use_reentrant=False)))


def run_backward_twice(model, inputs):
    loss = compute_loss(model.train()(*inputs))
    return compute_parameter_gradient(model, loss, retain_graph=True) + compute_parameter_gradient(model, loss)


def train_one_parameter(model, inputs):
    matrices = [parameter for parameter in model.requires_grad_(False).parameters() if parameter.dim() > 1]
    matrices[len(matrices) // 2].requires_grad_()
    return compute_parameter_gradient(model, compute_loss(model.train()(*inputs)))


def run_in_inference_mode(model, inputs):
    with torch.inference_mode():
        return model(*inputs)


def pickle_model(model, inputs):
    model.model = pickle.loads(pickle.dumps(model.model))
    return model(*inputs)


def run_onnx_export(model, inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(model, inputs, dynamic_shapes=(tuple(batch for _ in inputs),), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    larger = [torch.cat([x, x.flip(0)[:2]]).numpy() for x in inputs]
    return torch.from_numpy(
        session.run(None, {x.name: y for x, y in zip(session.get_inputs(), larger, strict=True)})[0]
    )


DERIVATIVES = [
    compute_gradient_penalty,
    compute_hessian_vector_product,
    compute_vectorized_jacobian,
    vmap_over_a_backward_pass,
]
ABILITIES = [
    *DERIVATIVES,
    run_forward_mode,
    run_func_grad,
    run_func_jacrev,
    run_func_jvp,
    compute_per_sample_gradients,
    trace_with_make_fx,
    edit_outputs_in_hooks,
    use_sparse_weights,
    disable_saved_tensor_hooks,
    offload_activations,
    run_with_checkpointing,
    run_backward_twice,
    train_one_parameter,
    run_in_inference_mode,
    pickle_model,
]
each_model = pytest.mark.parametrize("name", MODELS)


def create_model_pair(name, device="cpu"):
    """(stock, patched, inputs). For our own models, stock is a copy that runs on the reference backend."""
    if name.startswith(("neuralforecast", "transformers")):
        pytest.importorskip(name.partition("-")[0])
    example = MODELS[name](SIZES)
    inputs = tuple(x.to(device) for x in example.inputs.values())
    patched = copy.deepcopy(example.model) if name.startswith("tsfast") else create_patched_copy(example.model)
    return *(Forecaster(example._replace(model=model)).to(device).eval() for model in (example.model, patched)), inputs


def assert_ability_is_preserved(ability, name, device="cpu"):
    stock, patched, inputs = create_model_pair(name, device)
    try:
        with tsfast.use_backend("reference"):
            torch.manual_seed(1)
            expected = ability(stock, inputs)
    except Exception as error:
        if name.startswith("tsfast"):
            raise
        pytest.skip(f"the stock model cannot: {str(error)[:80]}")
    torch.manual_seed(1)
    assert_close(ability(patched, inputs), expected, tolerance=1e-4)


@each_model
@pytest.mark.parametrize("ability", ABILITIES)
def test_patching_keeps(ability, name):
    assert_ability_is_preserved(ability, name)


@pytest.mark.parametrize("name", ["neuralforecast-Informer", "neuralforecast-Autoformer"])
def test_aot_function_on_real_tensors(name):
    assert_ability_is_preserved(trace_with_aot_function, name)


@pytest.mark.parametrize("each_code_path", ["large inputs"], indirect=True)
@pytest.mark.parametrize("name", ["tsfast-Informer", "tsfast-Autoformer"])
@pytest.mark.parametrize("ability", [*DERIVATIVES, disable_saved_tensor_hooks, offload_activations, run_backward_twice])
def test_the_code_paths_of_large_inputs_keep(ability, name, each_code_path):
    assert_ability_is_preserved(ability, name)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("name", ["tsfast-Informer", "tsfast-Autoformer"])
@pytest.mark.parametrize("ability", [compute_hessian_vector_product, compute_vectorized_jacobian, offload_activations])
def test_the_kernels_keep(ability, name, device):
    assert_ability_is_preserved(ability, name, device)


@pytest.mark.parametrize("name", [name for name in MODELS if "transformers" not in name])  # whose stock ones fail
def test_onnx_with_a_dynamic_batch(name):
    stock, patched, inputs = create_model_pair(name)
    assert_close(
        run_onnx_export(patched, inputs), stock(*(torch.cat([x, x.flip(0)[:2]]) for x in inputs)), tolerance=1e-4
    )


def test_programs_exported_on_the_reference_run_without_tsfast(tmp_path):
    names = ["tsfast-Informer", "tsfast-Autoformer"]
    for name in names:
        _, patched, inputs = create_model_pair(name)
        with tsfast.use_backend("reference"):
            program = torch.export.export(patched, inputs, dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},) * 2,))
        torch.export.save(program, tmp_path / f"{name}.pt2")
        fewer = tuple(x[:2].clone() for x in inputs)
        torch.save((fewer, patched(*fewer).detach()), tmp_path / f"{name}.pt")
    script = """
import sys, torch
sys.modules.update(tsfast=None, tsfast_kernels=None)
for name in sys.argv[1:]:
    inputs, expected = torch.load(f"{name}.pt")
    torch.testing.assert_close(torch.export.load(f"{name}.pt2").module()(*inputs), expected)
"""
    subprocess.run([sys.executable, "-c", script, *names], cwd=tmp_path, check=True)
