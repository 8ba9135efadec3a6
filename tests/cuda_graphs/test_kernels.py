"""The kernels can be captured: no launch depends on tensor data, and dropout draws its seeds inside the graph."""

import pytest
import torch

import tsfast
from tests.cuda_graphs.support import WARMUP_CALLS, ModelPair, count_replays, run_training_step


@pytest.fixture(autouse=True)
def triton_backend(device, monkeypatch):
    if device.type == "cpu":
        from torch.utils._python_dispatch import _disable_current_modes

        from tests.harness import interpreter
        from tsfast_kernels.common import launcher

        interpreter.install()
        launch = launcher._launch_on_current_device

        def launch_unobserved(*args):
            """The interpreter copies its arguments with ATen calls, which a GPU's launch does not make."""
            with _disable_current_modes():
                launch(*args)

        monkeypatch.setattr(launcher, "_launch_on_current_device", launch_unobserved)
        monkeypatch.setattr("tsfast.ops.validation.is_readable", lambda tensor: False)  # as on a GPU
    with tsfast.use_backend("triton"):
        yield


@pytest.mark.parametrize(
    ("architecture", "is_padded"), [("Informer", False), ("Autoformer", False), ("Informer", True)]
)
def test_replayed_kernels_equal_eager_ones(architecture, is_padded, device):
    # On a CPU, key samples and dropout share one generator, so their order would differ under replay.
    dropout = 0.2 if architecture == "Autoformer" or device.type == "cuda" else 0.0
    sizes = {"d_model": 4, "n_heads": 1, "d_ff": 4, "e_layers": 1 + is_padded, "factor": 1}
    model = getattr(tsfast.models, architecture)(3, 3, 3, 12, 2, 2, dropout=dropout, embed=None, **sizes)
    pair = ModelPair(model.encoder if is_padded else model, device)

    def run_step(model, x):
        if not is_padded:
            return run_training_step(lambda x: model(x, None, x[:, :4], None), x)
        lengths = torch.randint(4, 13, (len(x),)).to(device)
        return run_training_step(lambda x: model(x[:, :, [0, 1, 2, 0]], lengths=lengths)[0], x)

    for _ in range(WARMUP_CALLS + 1):
        pair.check(run_step, batch_size=1)
    assert count_replays(pair.replayed) == 1, tsfast.get_replay_report(pair.replayed)
