"""Counts a step of each Hopper kernel's loops, and fails on code that would lose their speed.

A step is the shortest way around a loop: no mask, no softcap, and no wait that has to be repeated.
"""

import argparse
import re
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sass import Function, functions_in, short_name

_LINE = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;")
_TARGET = re.compile(r"\bBRA\b.*`\((\S+)\)")
_SERIALISED = re.compile(r".*\(C75(?:1\d|20)\).*")
# For 128 x 128 scores, the tensor cores need 2,048 cycles. Each scheduler must issue two consumers'
# steps and a producer's in well under that.
_MOST_IN_A_CONSUMER_STEP = 540
_MOST_IN_A_PRODUCER_STEP = 300

Step = list[str]


def _successors(code: list[str], labels: dict[str, int], at: int) -> Iterator[int]:
    target = _TARGET.search(code[at])
    if target:
        yield labels[target[1]]
    is_final = re.match(r"BRA `|EXIT|RET", code[at])
    if not is_final and at + 1 < len(code):
        yield at + 1


def _shortest_cycle(code: list[str], labels: dict[str, int], start: int) -> list[int]:
    came_from: dict[int, int] = {}
    queue = deque([start])
    while queue and start not in came_from:
        at = queue.popleft()
        for following in _successors(code, labels, at):
            if following not in came_from:
                came_from[following] = at
                queue.append(following)
    cycle = [came_from[start]] if start in came_from else []
    while cycle and cycle[-1] != start:
        cycle.append(came_from[cycle[-1]])
    return cycle[::-1]


def steps(listing: str, opcode: str) -> list[Step]:
    """The shortest way around each innermost loop that has `opcode`."""
    code: list[str] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif match := _LINE.match(line):
            code.append(match[1])
    anchors = (at for at, instruction in enumerate(code) if count([instruction], opcode))
    found = {
        frozenset(cycle): cycle for at in anchors if (cycle := _shortest_cycle(code, labels, at))
    }
    # Any way around an outer loop passes through an inner one, or at least past its first line.
    inner = [
        cycle
        for own, cycle in found.items()
        if not any(min(own) < min(other) < max(own) for other in found)
    ]
    return [[code[at] for at in sorted(cycle)] for cycle in inner]


def count(step: Step, opcode: str) -> int:
    """How many instructions have `opcode`."""
    return sum(re.search(rf"\b{opcode}\b", text) is not None for text in step)


def _exponentials_overlap_a_product(step: Step) -> bool:
    """Whether all lie between the wait for the first product and that for the second."""
    waits = [at for at, text in enumerate(step) if "DEPBAR.LE gsb0" in text]
    exponentials = [at for at, text in enumerate(step) if "MUFU.EX2" in text]
    return (
        len(waits) > 1
        and step[waits[0]].endswith("0x1")
        and all(waits[0] < at < waits[1] for at in exponentials)
    )


def faults(function: Function) -> Iterator[str]:
    """What a kernel must not have."""
    if function.spilled_bytes or function.stack_bytes:
        yield "it uses local memory"
    consumers, producers = steps(function.listing, "HGMMA"), steps(function.listing, "LDGSTS")
    if not consumers or not producers:
        yield "its loops were not found"
    for step in consumers:
        if len(step) > _MOST_IN_A_CONSUMER_STEP:
            yield f"a consumer's step has {len(step)} instructions"
        if count(step, "R2UR") or count(step, "BRA.DIV"):
            yield "a consumer's loop is not uniform"
        if not _exponentials_overlap_a_product(step):
            yield "its exponentials do not run beside a product"
    for step in producers:
        if len(step) > _MOST_IN_A_PRODUCER_STEP:
            yield f"a producer's step has {len(step)} instructions"


def _row(name: str, function: Function) -> str:
    def counts(*opcodes: str) -> str:
        found = steps(function.listing, opcodes[0])
        return "; ".join(", ".join(str(count(s, x)) for x in ("", *opcodes)) for s in found)

    consumer, producer = counts("HGMMA", "MUFU"), counts("LDGSTS")
    return f"{short_name(name):44}{function.registers:9}  {consumer:30}{producer}"


def main() -> int:
    """Print the table and the faults."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubins", type=Path, nargs="+", help="each with ptxas's .log beside it")
    found: list[str] = []
    print(f"{'':44}registers  {'consumer: all, HGMMA, MUFU':30}producer: all, LDGSTS")
    for cubin in parser.parse_args().cubins:
        found += _SERIALISED.findall(cubin.with_suffix(".log").read_text())
        for name, function in sorted(functions_in(cubin).items()):
            print(_row(name, function))
            found += [f"{short_name(name)}: {fault}" for fault in faults(function)]
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
