"""Our models and patched ones, with the rest of PyTorch."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsfast
from tests.accuracy import assert_close, assert_gradients_close, get_parameter_gradients
from tsfast.testing.examples import Sizes, build_huggingface_example, build_neuralforecast_example

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class EncoderDecoder(nn.Module):
    """An encoder and a decoder as a function of one series [B,L,16] of any length."""

    def __init__(self, name, dropout=0.0, factor=3):
        super().__init__()
        self.host, self.architecture = name.split("-")
        sizes = Sizes(seq_len=300, dropout=dropout)
        if self.host == "tsfast":
            options = {"factor": factor, "d_model": 16, "n_heads": 2, "d_ff": 24, "dropout": dropout, "embed": None}
            self.model = getattr(tsfast.models, self.architecture)(16, 16, 16, 48, 8, 8, **options)
        elif self.host == "neuralforecast":
            model = build_neuralforecast_example(self.architecture, sizes, factor=factor).model
            self.model = nn.ModuleList([model.encoder, model.decoder.layers[0]])
        else:
            factors = {"sampling_factor" if self.architecture == "Informer" else "autocorrelation_factor": factor}
            model = build_huggingface_example(self.architecture, sizes, **factors).model.model
            self.model = nn.ModuleList([model.encoder.layers[0], model.decoder.layers[0]])
        if self.host != "tsfast":
            tsfast.patch(self.model)

    def forward(self, x):
        if self.host == "tsfast":
            return self.model(x, None, x[:, :16], None)
        encoder, decoder = self.model
        out = decoder(x, encoder(x)[0]) if self.host == "neuralforecast" else decoder(x, None, encoder(x, None))
        return out[0] * out[1].mean() if isinstance(out, tuple) else out


NAMES = [
    f"{host}-{architecture}"
    for host in ("tsfast", "neuralforecast", "transformers")
    for architecture in ("Informer", "Autoformer")
]
each_model = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compute_outputs_and_gradients(model, call, x):
    model.zero_grad()
    torch.manual_seed(1)
    out = call(x)
    (out * torch.arange(out.numel(), device=x.device).view(out.shape).sin()).sum().backward()
    return out, get_parameter_gradients(model)


def assert_same_as_eager(model, call, x):
    (out, gradients), (expected, expected_gradients) = (
        compute_outputs_and_gradients(model, f, x) for f in (call, model)
    )
    assert_close(out, expected)
    assert_gradients_close(gradients, expected_gradients)


@each_model
def test_compiles_whole_for_all_lengths(name):
    model = EncoderDecoder(name)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")  # which draws as eager does
    assert_same_as_eager(model, compiled, torch.randn(3, 96, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (100, 200):
            assert_same_as_eager(model, compiled, torch.randn(3, length, 16))


@pytest.mark.parametrize("name", ["tsfast-Informer", "neuralforecast-Autoformer"])
def test_a_compiled_cpu_graph_keeps_the_onednn_matmuls_and_dropout_masks(name, each_code_path):
    model, x = EncoderDecoder(name, dropout=0.2), torch.randn(3, 96, 16)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.profiler.profile() as profile:
        compute_outputs_and_gradients(model, compiled, x)
    called = {event.name for event in profile.events()}
    assert {"tsfast::onednn_projection", "tsfast::onednn_projection_backward", "tsfast::draw_in_bulk"} <= called
    if tsfast.backends.pytorch.thresholds.MIN_BULK_DRAW == 0:  # eager calls then draw the same masks
        assert_same_as_eager(model, compiled, x)


def test_inductor_matches_eager_with_a_seeded_sample():
    class Operators(nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse = tsfast.nn.AttentionLayer(tsfast.nn.ProbAttention(True, 2, eval_seed=7), 16, 2)
            correlation = tsfast.nn.AutoCorrelationLayer(tsfast.nn.AutoCorrelation(), 16, 2)
            self.periodic = tsfast.nn.AutoformerEncoderLayer(correlation, 16)

        def forward(self, x):
            return self.periodic(self.sparse(x, x, x)[0])[0]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Operators().eval().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for length in (50, 201):
            assert_same_as_eager(model, compiled, torch.randn(3, length, 16, device=device))


@each_model
def test_exports_with_a_dynamic_length(name, tmp_path):
    model = EncoderDecoder(name).eval()
    program = torch.export.export(model, (torch.randn(3, 96, 16),), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    x, results = torch.randn(3, 200, 16), []
    for run in (torch.export.load(tmp_path / "model.pt2").module(), model):
        torch.manual_seed(1)
        results.append(run(x))
    assert "tsfast" in str(program.graph)
    assert "onednn" not in str(program.graph)  # a stored program may move to another device
    assert_close(*results)


@each_model
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_samples_and_masks(name, reentrant):
    model = EncoderDecoder(name, dropout=0.2)
    x = torch.randn(12, 60, 16, requires_grad=True)
    assert_same_as_eager(model, lambda x: checkpoint(model, x, use_reentrant=reentrant), x)


@each_model
def test_autocast_with_a_gradient_scaler(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = EncoderDecoder(name, dropout=0.1).to(device), torch.randn(3, 50, 16, device=device)
    before = copy.deepcopy(model)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler(device, init_scale=64)
    with torch.autocast(device, torch.float16):
        loss = (model(x).float() - 1).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 64  # no gradient overflowed
    assert not all(map(torch.equal, model.parameters(), before.parameters()))


@each_model
def test_a_step_never_reads_a_tensor(name):
    model = EncoderDecoder(name, dropout=0.1).to("meta")
    model(torch.empty(3, 51, 16, device="meta")).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@each_model
def test_data_parallel_replicas_use_their_own_weights(name):
    def replicate_module(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {key: child and replicate_module(child) for key, child in module._modules.items()}
        for key, parameter in module._parameters.items():
            setattr(replica, key, None if parameter is None else parameter * 1)
        return replica

    model = EncoderDecoder(name, factor=100 if "Informer" in name else 3)
    if torch.cuda.device_count() < 2:
        assert_same_as_eager(model, lambda x: replicate_module(model)(x), torch.randn(2, 50, 16))
    else:
        model, x = model.cuda().eval(), torch.randn(1, 50, 16, device="cuda").repeat(4, 1, 1)
        assert_close(nn.DataParallel(model)(x), model(x), tolerance=1e-2)


def test_distributed_data_parallel_finds_no_unused_parameters(tmp_path):
    command = [sys.executable, "-m", "tests.test_pytorch_features", str(tmp_path / "store")]
    root = os.path.dirname(os.path.dirname(__file__))
    workers = [
        subprocess.Popen([*command, str(rank)], cwd=root, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
        for rank in range(2)
    ]
    assert [worker.wait(300) for worker in workers] == [0, 0]


def train_distributed(store, rank):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for name in NAMES:
        model = nn.parallel.DistributedDataParallel(EncoderDecoder(name, dropout=0.1))
        torch.manual_seed(rank)
        for _ in range(2):  # the second step raises if the first left a parameter out
            model(torch.randn(3, 50, 16)).square().mean().backward()
        local_gradients = torch.cat([grad.flatten() for grad in get_parameter_gradients(model).values()])
        all_gradients = [torch.empty_like(local_gradients) for _ in range(2)]
        torch.distributed.all_gather(all_gradients, local_gradients)
        assert torch.equal(*all_gradients)
    torch.distributed.destroy_process_group()


@needs_gpu
@each_model
def test_a_step_is_captured_without_synchronising(name):
    model = EncoderDecoder(name, factor=100 if "Informer" in name else 3).cuda()
    x = torch.randn(3, 50, 16, device="cuda")
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(model), (x.clone(),))
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = model(-x)
        expected.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(graphed(-x), expected)


def build_patched_model(name, device, **options):
    """A whole patched model, and a function that takes its training loss."""
    pytest.importorskip("neuralforecast")
    example = build_neuralforecast_example(name, Sizes(dropout=options.pop("dropout")), **options)
    tsfast.patch(example.model)
    inputs = {key: x.to(device) for key, x in example.inputs.items()}
    return example.model.to(device).train(), lambda model: example.forecast(model, inputs).square().mean()


@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
def test_a_whole_patched_model_is_one_graph_with_no_cpu_tensor(name):
    """A CUDA graph needs that. The meta device replaces the GPU here."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    devices = []

    def record_devices(graph, inputs):
        values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
        devices.append({x.device.type for x in values if isinstance(x, torch.Tensor)})
        return make_boxed_func(graph)

    model, compute_loss = build_patched_model(name, "meta", dropout=0.1)
    model.compile(fullgraph=True, backend=aot_autograd(fw_compiler=record_devices))
    compute_loss(model).backward()
    assert devices == [{"meta"}, {"meta"}]  # forward and backward


@needs_gpu
@pytest.mark.parametrize("name", ["Informer", "Autoformer"])
def test_reduce_overhead_replays_a_whole_patched_model(name):
    model, compute_loss = build_patched_model(name, "cuda", dropout=0.0, factor=100 if name == "Informer" else 3)
    compiled = copy.deepcopy(model)
    compiled.compile(fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(4):  # it warms up, records, and then replays
            for version in (model, compiled):
                version.zero_grad()
                compute_loss(version).backward()
            assert_gradients_close(get_parameter_gradients(compiled), get_parameter_gradients(model))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


if __name__ == "__main__":
    train_distributed(sys.argv[1], int(sys.argv[2]))
