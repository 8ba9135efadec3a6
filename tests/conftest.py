import contextlib
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from bench.cases import FORECASTING_PACKAGES

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import

if not all(map(importlib.util.find_spec, FORECASTING_PACKAGES)):
    collect_ignore = ["forecasting", "hosts/test_training_protocol.py"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that imports a host that is not installed is skipped, so that the suite runs on a bare GPU machine."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in ("neuralforecast", "transformers"):
            pytest.skip(f"absent: needs {error.name}")
        raise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def tuned_at_any_size(request, monkeypatch):
    """Most tests' inputs are so small that `auto` would leave them to the host, and compare the host with itself."""
    from tsfast.backends.pytorch import thresholds

    if "as_shipped" not in request.keywords:
        monkeypatch.setattr(thresholds, "MIN_TUNED", dict.fromkeys(thresholds.MIN_TUNED, 0))


@pytest.fixture(params=["reference", "pytorch", "triton", *["pytorch on cuda"] * HAS_GPU])
def backend(request):
    """Runs a test once on each backend. Without a GPU the kernels run in the interpreter, under the access checks."""
    import tsfast

    name = request.param.split()[0]
    with contextlib.ExitStack() as stack:
        if name == "triton":
            if importlib.util.find_spec("triton") is None:
                pytest.skip("Triton is not installed")
            if not HAS_GPU:
                from tests.harness import access, interpreter

                interpreter.install()
                stack.enter_context(access.checked())
        # cuDNN's TF32 is on by default, and the kernels follow it where they stand in for a convolution.
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        stack.enter_context(tsfast.use_backend(name))
        yield name


@pytest.fixture
def device(backend, request):
    on_gpu = HAS_GPU and request.node.callspec.params["backend"] in ("triton", "pytorch on cuda")
    return torch.device("cuda" if on_gpu else "cpu")


LOWERED_SIZES = {
    "THREAD_CHUNK": 300,
    "MIN_PREFETCH": 0,
    "MIN_FUSED_NORM": 0,
    "MAX_POOLED_ROW": 4,
    "ACCELERATOR_CHUNK": 300,
    "MAX_CHUNK": 500,
    "MIN_LANES": 2,
    "MIN_ONEDNN_MULTIPLICATIONS": 0,
    "MIN_CONVOLVED_ROWS": 0,
    "MIN_BULK_DRAW": 0,
    "SCORE_TILE": 200,
    "DENSE_PER_SAMPLED": 0,
    "FEW_ELEMENTS": 0,
    "MAX_GRAM_LENGTH": 0,
    "MAX_GATHERED_WINDOW": 12,
    "MIN_GATHERED_CHANNELS": 4,
    "FEW_ROWS": 0,
    "MAX_DATA_CHANNELS": 3,
}


@pytest.fixture(params=["small inputs", "large inputs"])
def each_code_path(request, monkeypatch):
    """Runs a test as it is, and again with every size threshold of the `pytorch` backend lowered to its inputs."""
    from tsfast.backends.pytorch import thresholds

    assert LOWERED_SIZES.keys() == {name for name in vars(thresholds) if name.isupper()} - {"MIN_TUNED"}
    for name, size in LOWERED_SIZES.items() if request.param == "large inputs" else ():
        monkeypatch.setattr(thresholds, name, size)
