"""The devices that the kernels support, their resources, and their matmul precisions."""

import functools
from typing import Any, NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


class KernelError(RuntimeError):
    """Triton cannot compile or load a kernel, for example without a C compiler, Python headers or `libcuda`."""

    def __init__(self, message: str, cause: Exception | None = None) -> None:
        while cause is not None and isinstance(cause.__cause__, Exception):  # one wrapper per device function
            cause = cause.__cause__
        last_line = str(cause).strip().rpartition("\n")[2]
        super().__init__(message if cause is None else f"{message} ({type(cause).__name__}: {last_line})")


class Hardware(NamedTuple):
    arch: int | str  # 90 for sm_90, or an AMD name such as "gfx942"
    sm_count: int
    shared_memory: int  # the maximum for one program, in bytes

    @property
    def is_amd(self) -> bool:
        return isinstance(self.arch, str)

    @property
    def has_tf32(self) -> bool:
        """Whether this is an NVIDIA GPU whose tensor cores Triton uses: those from sm_80 on, with TF32 and bf16."""
        return isinstance(self.arch, int) and self.arch >= 80


H100 = Hardware(90, 132, 232_448)


@functools.cache
def supports(device: torch.device) -> bool:
    """Whether the kernels can run on tensors of this device."""
    if device.type != "cuda":
        return device.type == "cpu" and INTERPRETED
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.startswith("gfx942")
    return (properties.major, properties.minor) >= (7, 5)


@functools.cache
def supports_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels accept `dtype` on a supported `device`. sm_75 has no bf16 instructions."""
    if dtype == torch.bfloat16 and device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8
    return dtype in (torch.float32, torch.float16, torch.bfloat16)


def get_triton_driver() -> Any:
    try:
        return triton.runtime.driver.active  # the first use builds and loads a C module
    except Exception as error:
        raise KernelError("Triton's driver cannot start", error) from error


@functools.cache
def get_hardware(device_index: int) -> Hardware:
    """Describe the GPU with the index that `Tensor.get_device` returns. The interpreter counts as an H100."""
    if INTERPRETED:
        return H100
    driver = get_triton_driver()
    with torch.cuda.device(device_index):
        properties = driver.utils.get_device_properties(driver.get_current_device())
        arch = driver.get_current_target().arch
    return Hardware(arch, properties["multiprocessor_count"], properties["max_shared_mem"])


def get_accurate_dot_precision(dtype: torch.dtype, gpu: Hardware) -> str:
    """The `input_precision` that gives `tl.dot` fp32 accuracy, whatever PyTorch's TF32 flag says."""
    return "tf32x3" if dtype == torch.float32 and gpu.has_tf32 else "ieee"


def get_dot_precision(dtype: torch.dtype, gpu: Hardware) -> str:
    """The `input_precision` for a matmul that the stock code has too: TF32 if PyTorch's flag allows it."""
    if dtype == torch.float32 and gpu.has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return get_accurate_dot_precision(dtype, gpu)


def get_operand_format(dtype: torch.dtype, gpu: Hardware) -> str:
    """The fastest `FORMAT` of `operands.py` that keeps the precision of `dtype`, whatever PyTorch's TF32 flag says."""
    if dtype == torch.float32:
        return "bf16x6" if gpu.has_tf32 else "fp32"
    return "fp32" if gpu.arch == 75 else "fp16" if dtype == torch.float16 else "bf16"
