"""Reads what ptxas and nvdisasm say of the functions in a cubin."""

import re
import subprocess
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_ARITHMETIC = ("FFMA", "DFMA", "HMMA", "HGMMA")
_USAGE = re.compile(
    r"entry function '(\S+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) reg",
    re.DOTALL,
)
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(\w+)[^`]*(?:`\((\S+)\))?")


@dataclass(frozen=True)
class Function:
    """A `__global__` function, as it was compiled."""

    registers: int
    spilled_bytes: int
    stack_bytes: int
    listing: str


def main_loop(listing: str) -> Counter[str]:
    """Counts by opcode, of the loop with the most arithmetic outside the loops within it."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for line in listing.splitlines():
        if line.endswith(":"):
            labels[line[:-1]] = len(opcodes)
        elif match := _INSTRUCTION.match(line):
            opcodes.append(match[1])
            if match[1] == "BRA" and match[2] in labels:
                ends[labels[match[2]]] = len(opcodes)
            if match[1] == "EXIT":
                # What follows a path's end is rarely run, and jumps back without being a loop.
                labels = {} if "@" not in line else labels
    loops = [range(start, end) for start, end in ends.items() if end - start > 1]

    def weight(loop: range) -> tuple[int, int]:
        inner = (other for other in loops if other != loop and other.start in loop)
        own = set(loop).difference(*inner)
        return sum(opcodes[i] in _ARITHMETIC for i in own), len(own)

    return Counter(opcodes[i] for i in max(loops, key=weight, default=range(0)))


def short_name(name: str) -> str:
    """A demangled name without its namespaces and parameters."""
    return re.sub(r"void |\w+::|\(anonymous namespace\)::", "", name).partition("(")[0]


def demangled(symbols: list[str]) -> list[str]:
    """In their order."""
    return subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True).splitlines()


def functions_in(cubin: Path) -> dict[str, Function]:
    """By demangled name. The output of `ptxas -v` lies beside the cubin, as a .log."""
    nvdisasm = next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm"))
    listing = subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)
    _, *parts = re.split(r"^\.text\.(\S+):$", listing, flags=re.MULTILINE)
    code = dict(zip(parts[::2], parts[1::2], strict=True))
    usage = _USAGE.findall(cubin.with_suffix(".log").read_text())
    names = demangled([name for name, *_ in usage])
    return {
        readable: Function(int(registers), int(spilled), int(stack), code[name])
        for readable, (name, stack, spilled, registers) in zip(names, usage, strict=True)
    }
