import types

import pytest
import torch

from tests.kernels.support import DEVICE
from tsfast_kernels.common.device import supports, supports_dtype


@pytest.mark.parametrize(
    ("hip", "properties", "expected"),
    [
        (None, {"major": 7, "minor": 0}, False),
        (None, {"major": 7, "minor": 5}, True),
        (None, {"major": 8, "minor": 0}, True),
        (None, {"major": 12, "minor": 0}, True),
        ("6.4", {"major": 9, "gcnArchName": "gfx942:sramecc+:xnack-"}, True),
        ("6.4", {"major": 10, "gcnArchName": "gfx1030"}, False),
    ],
)
def test_supported_gpus(monkeypatch, hip, properties, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(**properties))
    assert supports.__wrapped__(torch.device("cuda:0")) == expected


@pytest.mark.parametrize(
    ("major", "expected"), [(7, [torch.float32, torch.float16]), (8, [torch.float32, torch.float16, torch.bfloat16])]
)
def test_supported_dtypes(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(major=major))
    dtypes = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
    assert [dtype for dtype in dtypes if supports_dtype.__wrapped__(torch.device("cuda:0"), dtype)] == expected


def test_the_cpu_is_supported_only_by_the_interpreter(offline):
    assert supports(DEVICE)
    assert not supports(torch.device("meta"))
    assert not offline(supports, torch.device("cpu"))
