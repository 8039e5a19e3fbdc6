"""Reads an NVIDIA kernel's machine code. Every figure is a static count."""

import functools
import math
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(
    r"^\s+/\*(?P<address>[0-9a-f]+)\*/\s+(?:@\S+\s+)?(?P<opcode>[^\s;]+)(?P<operands>[^;]*);", re.M
)
_ACCESS_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


class MachineCode(NamedTuple):
    registers: int
    spill_bytes: int
    instructions: int
    tensor_core: str  # the matrix instruction, such as HGMMA for Hopper's wgmma
    serialised: bool  # for want of registers, ptxas made each wgmma wait for the one before
    pipelined: bool  # a loop copies ahead, from global to shared memory
    wide_share: float  # of the bytes moved, the share in 16-byte accesses
    per_byte: float  # instructions per byte moved
    per_score: float  # instructions per exp2 in the tensor-core loop


@functools.cache
def read(cubin: bytes) -> MachineCode:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        return parse(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def parse(listing: str) -> MachineCode:
    """The ratios are those of the loop that does the work, or of the whole kernel where no loop does."""
    code = [match for match in _INSTRUCTION.finditer(listing) if match["opcode"] != "NOP"]
    opcodes = [match["opcode"] for match in code]
    line_at = {int(match["address"], 16): line for line, match in enumerate(code)}
    loops = []
    for line, match in enumerate(code):
        target = re.search(r"0x[0-9a-f]+", match["operands"]) if match["opcode"].startswith("BRA") else None
        if target and (start := line_at.get(int(target[0], 16), line)) < line:
            loops.append(opcodes[start : line + 1])

    def count(body: list[str], pattern: str) -> int:
        return sum(re.match(pattern, opcode) is not None for opcode in body)

    products = [loop for loop in loops if count(loop, r"\w+MMA") and count(loop, "MUFU.EX2")]
    work = min(products or [loop for loop in loops if count(loop, "STG")] or [opcodes], key=len)
    accesses = [_bytes_moved(opcode) for opcode in work if re.match(r"(LDG|LDGSTS|STG)\.", opcode)]
    moved = math.inf if count(opcodes, "UTMA") else sum(accesses) or 1  # descriptors move whole tiles, uncounted
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    return MachineCode(
        registers=int(registers),
        spill_bytes=int(stack),
        instructions=len(opcodes),
        tensor_core=next((opcode.split(".")[0] for opcode in opcodes if re.match(r"\w+MMA", opcode)), ""),
        serialised=0 < count(opcodes, "HGMMA") <= count(opcodes, "WARPGROUP.DEPBAR"),
        pipelined=any(count(loop, "LDGSTS|UTMALDG") for loop in loops),
        wide_share=round(16 * accesses.count(16) / moved, 2),
        per_byte=round(len(work) / moved, 1),
        per_score=round(len(work) / count(work, "MUFU.EX2"), 1) if products else 0.0,
    )


def _bytes_moved(opcode: str) -> int:
    return next((_ACCESS_BYTES[suffix] for suffix in opcode.split(".") if suffix in _ACCESS_BYTES), 4)
