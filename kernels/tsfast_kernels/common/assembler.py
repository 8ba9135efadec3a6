"""Detect a bug in the ptxas that Triton ships before version 3.9, which affects sm_90.

Triton reuses shared memory for tiles whose lifetimes do not overlap. If two `wgmma` operands have the same address and
different row pitches (counted up to 128 bytes), ptxas leaves a matrix descriptor uninitialised. The kernel then faults
or returns wrong results.
"""

import collections
import re

import triton

FAULTY = tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 9)

# A descriptor is an address plus a 64-bit constant, whose top two bits encode the row pitch.
_DESCRIPTOR = re.compile(r"(?:add\.s64|or\.b64)\s+%rd\d+, (%rd\d+), (-?\d{19});")


def is_miscompiled(ptx: str) -> bool:
    """Whether the installed Triton's ptxas miscompiles `ptx`."""
    if not FAULTY or "wgmma" not in ptx:
        return False
    row_pitches = collections.defaultdict(set)
    for address, constant in _DESCRIPTOR.findall(ptx):
        row_pitches[address].add(int(constant) % 2**64 >> 62)
    return any(len(pitches) > 1 for pitches in row_pitches.values())
