import pytest

from tsfast_kernels.common import assembler


@pytest.mark.parametrize(
    ("second_layout", "expected"), [(0x4000004000000080, False), (0x8000002000000040 - 2**64, True)]
)
def test_descriptors_with_different_row_pitches_are_detected(monkeypatch, second_layout, expected):
    ptx = f"add.s64 %rd2, %rd1, {0x4000004000010002};\nadd.s64 %rd3, %rd1, {second_layout};\nwgmma.mma_async"
    monkeypatch.setattr(assembler, "FAULTY", True)
    assert assembler.is_miscompiled(ptx) == expected
    monkeypatch.setattr(assembler, "FAULTY", False)
    assert not assembler.is_miscompiled(ptx)
