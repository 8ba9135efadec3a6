"""The resource usage of a compiled kernel, read from its binary."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from tests.harness.driver import TARGETS, use_fake_gpu
from tsfast_kernels.common import assembler
from tsfast_kernels.common.config import ceil_div

REGISTERS_PER_SM = 65_536  # on every NVIDIA target
MAX_THREADS_PER_SM = {75: 1024, 80: 2048, 86: 1536, 90: 2048, 100: 2048, 120: 1536}
MAX_PROGRAMS_PER_SM = {75: 16, 80: 32, 86: 16, 90: 32, 100: 32, 120: 24}


class Resources(NamedTuple):
    kernel: str
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    widest_load: int  # bytes per thread
    matrix_unit: str  # the tensor-core instruction, or ""


def _parse_number(pattern, text):
    return int(re.search(pattern, text)[1])


def _find_first(names, text):
    return next((name for name in names if name in text), "")


def _run_tool(kernel, tool, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        return subprocess.run([tool.path, option, binary.name], capture_output=True, text=True, check=True).stdout


def _read_nvidia_usage(kernel):
    usage = _run_tool(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage")
    ptx = kernel.asm["ptx"]
    loads = re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (\w+)", ptx)
    widths = [int(lanes or 1) * int(bits) // 8 for lanes, bits in loads] + [int(size, 0) for size in copies]
    matrix_unit = _find_first(["tcgen05.mma", "wgmma", "mma.sync"], ptx)
    return _parse_number(r"REG:(\d+)", usage), _parse_number(r"STACK:(\d+)", usage), max(widths), matrix_unit


def _read_amd_usage(kernel):
    code = kernel.asm["amdgcn"]
    widths = [4 * int(words or 1) for words in re.findall(r"(?:global|buffer)_load_dword(?:x(\d))?", code)]
    registers = _parse_number(r"\.vgpr_count:\s+(\d+)", code)
    spilled = _parse_number(r"\.private_segment_fixed_size:\s+(\d+)", code)
    return registers, spilled, max(widths, default=2), _find_first(["mfma"], code)


def compile_binaries(target, workload, *args, **kwargs):
    """Run `workload` for a target, and return each distinct kernel that it launched."""
    with use_fake_gpu(target) as launches:
        workload(*args, **kwargs)
    return list({(launch.name, launch.variant): launch.kernel for launch in launches}.values())


def read_resources(kernel):
    read = _read_amd_usage if "amdgcn" in kernel.asm else _read_nvidia_usage
    assert not assembler.is_miscompiled(kernel.asm.get("ptx", "")), f"this Triton miscompiles {kernel.name}"
    registers, spilled, widest_load, matrix_unit = read(kernel)
    warps, shared = kernel.metadata.num_warps, kernel.metadata.shared
    return Resources(kernel.name, warps, registers, spilled, shared, widest_load, matrix_unit)


def compile_and_inspect(target, workload, *args, **kwargs):
    return [read_resources(kernel) for kernel in compile_binaries(target, workload, *args, **kwargs)]


def count_instructions(kernel):
    """The machine instructions in a binary, and the barriers among them. A loop's body counts once."""
    if "amdgcn" in kernel.asm:
        names = re.findall(r"^\t([a-z]\w+)", kernel.asm["amdgcn"], re.MULTILINE)
    else:
        listing = _run_tool(kernel, triton.knobs.nvidia.nvdisasm, "--print-code")
        names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(\w+)", listing)
    return len(names) - names.count("NOP"), names.count("BAR") + names.count("s_barrier")


def count_resident_programs(resources, target):
    """How many programs fit one NVIDIA SM at a time, by registers, threads and shared memory. None for AMD."""
    gpu = TARGETS[target]
    if gpu.is_amd:
        return None
    # Registers are allocated in multiples of 8 from four register files. CUDA reserves 1 KB of shared memory a program.
    warps = 4 * (REGISTERS_PER_SM // 4 // (32 * 8 * ceil_div(resources.registers, 8)))
    reserved = 1024 if gpu.arch >= 80 else 0
    return min(
        min(warps, MAX_THREADS_PER_SM[gpu.arch] // 32) // resources.warps,
        (gpu.shared_memory + reserved) // max(resources.shared_bytes + reserved, 1),
        MAX_PROGRAMS_PER_SM[gpu.arch],
    )
