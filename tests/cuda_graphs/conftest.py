import warnings

import pytest
import torch

import tsfast
from tsfast.cuda_graphs import driver


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """CUDA where there is one. Otherwise the CPU, with a driver that records the reference backend's ATen calls."""
    warnings.simplefilter("error", tsfast.ReplayWarning)
    if torch.cuda.is_available():
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield torch.device("cuda", 0)
        return
    pytest.importorskip("triton")
    from tests.cuda_graphs.cpu_driver import CpuDriver

    monkeypatch.setitem(driver.DRIVER_CLASSES, "cpu", CpuDriver)
    with tsfast.use_backend("reference"):
        yield torch.device("cpu")
