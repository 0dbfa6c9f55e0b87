"""Prints each named CUDA kernel's registers, shared memory, occupancy and main loop, with no card.

The compiler gives all but the size of a launch. That comes from the conformance cases on the
software GPU, which also show which functions a named kernel launches.
"""

import argparse
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

from sass import Function, demangled, functions_in, main_loop, short_name

# The shared memory and threads of one multiprocessor, by architecture.
_PROCESSORS = {
    80: (164 << 10, 2048),
    86: (100 << 10, 1536),
    89: (100 << 10, 1536),
    90: (228 << 10, 2048),
    100: (228 << 10, 2048),
    120: (100 << 10, 1536),
}
_KINDS = (
    "FFMA",
    "DFMA",
    "HMMA",
    "HGMMA",
    "IMAD",
    "LDG",
    "LDGSTS",
    "LDS",
    "LDSM",
    "SHFL",
    "REDG",
    "BAR",
)

# For a function and its threads: the most shared memory that a launch asked for.
Launches = dict[tuple[str, int], int]


def blocks_on_a_processor(architecture: int, registers: int, threads: int, shared: int) -> int:
    """Each quarter of a multiprocessor has 512 registers a lane, and hands them out in eights."""
    memory, most_threads = _PROCESSORS[architecture]
    warps = 4 * (512 // (-(-registers // 8) * 8))
    return min(warps // (threads // 32), most_threads // threads, memory // (shared + 1024))


def launches_by_kernel(program: Path) -> dict[str, Launches]:
    """Run the conformance cases on the software GPU, and read their trace."""
    trace = subprocess.run(
        [program, "--gtest_filter=CudaConformance.*"],
        env=os.environ | {"GATHEROPS_TRACE": "1", "SOFTGPU_TRACE": "1"},
        capture_output=True,
        check=True,
        text=True,
    ).stderr
    symbols = sorted(set(re.findall(r" symbol=(\S+)", trace)))
    functions = dict(zip(symbols, demangled(symbols), strict=True))
    shared: Launches = defaultdict(int)
    calls: dict[tuple[str, int], set[frozenset[str]]] = defaultdict(set)
    kernels = frozenset[str]()
    for line in trace.splitlines():
        if line.startswith("gatherops: "):
            kernels = frozenset(part.split()[0] for part in line.split(": ")[2].split("; "))
        elif launch := re.search(r"threads=(\d+) shared=(\d+) .* symbol=(\S+)", line):
            key = functions[launch[3]], int(launch[1])
            shared[key] = max(shared[key], int(launch[2]))
            calls[key].add(kernels)
    found: dict[str, Launches] = defaultdict(dict)
    for key, callers in calls.items():
        # A backward pass may run several named kernels, and then a launch could be any one's.
        alone = [name for names in callers if len(names) == 1 for name in names]
        for name in alone or frozenset.intersection(*callers):
            found[name][key] = shared[key]
    return found


def _row(architecture: int, name: str, function: Function, threads: int, shared: int) -> str:
    blocks = blocks_on_a_processor(architecture, function.registers, threads, shared)
    loop = main_loop(function.listing)
    kinds = "".join(f", {loop[kind]} {kind}" for kind in _KINDS if loop[kind])
    return (
        f"  {short_name(name):52}{function.registers:5}{function.spilled_bytes:7}"
        f"{shared / 1024:7.0f}{blocks:5} of {threads:<6}{loop.total()}{kinds}"
    )


def main() -> None:
    """Print the report."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="only the kernels whose name has one of these")
    parser.add_argument("--architecture", type=int, choices=_PROCESSORS, required=True)
    parser.add_argument("--tests", type=Path, required=True, help="the program of the C++ tests")
    parser.add_argument("--cubins", type=Path, nargs="+", required=True)
    options = parser.parse_args()
    compiled: dict[str, Function] = {}
    for cubin in options.cubins:
        compiled |= functions_in(cubin)

    print(f"{f'sm_{options.architecture}':49} registers spills  KB   blocks     main loop")
    for kernel, launches in sorted(launches_by_kernel(options.tests).items()):
        if not any(pattern in kernel for pattern in options.patterns or [""]):
            continue
        print(kernel)
        loops = [key for key in launches if "each_kernel<" in key[0] or "cub::" in key[0]]
        for (name, threads), shared in sorted(launches.items()):
            if (name, threads) not in loops:
                print(_row(options.architecture, name, compiled[name], threads, shared))
        if loops:
            print(f"  and {len(loops)} functions that are element-wise or CUB's")


if __name__ == "__main__":
    main()
