"""Includes point one way. docs/internals/architecture.md has the order."""

import re
from pathlib import PurePosixPath

import pytest

from helpers import ROOT

HELPERS = {"api", "core", "simd", "cuda"}
LIBRARY = HELPERS | {"call", "cpu kernels", "cuda kernels", "frontend", "entry"}
MAY_INCLUDE = {
    "api": {"api"},
    "core": {"api", "core"},
    "simd": {"api", "core", "simd"},
    "cuda": {"api", "core", "cuda"},
    "call": {"api", "core", "call"},
    "cpu kernels": {"api", "core", "simd", "call", "cpu kernels"},
    "cuda kernels": {"api", "core", "cuda", "call", "cuda kernels"},
    "frontend": HELPERS | {"frontend"},
    "registry": LIBRARY | {"registry"},
    "entry": LIBRARY | {"registry"},
    "probes": HELPERS | {"frontend", "probes"},
    "conformance": HELPERS | {"frontend", "call", "registry", "conformance"},
}
# Of an operator's own files, these are no part of its front end, whatever they include.
BELOW_THE_FRONT_END = re.compile(r"(\w+_)?call\.\w+|problem\.h|reference\w*\.cc")


def read_includes():
    """What each file includes of ours, by the path that includes spell."""
    return {
        path.relative_to(folder).as_posix(): re.findall(r'#include "(.*)"', path.read_text())
        for folder in (ROOT / "include", ROOT / "src")
        for path in folder.rglob("*.*")
    }


def layer_of(name, includes):
    parts = name.split("/")
    if parts[0] != "ops":
        return "api" if parts[0] == "gatherops" else parts[0]
    if parts[-2] in ("cpu", "cuda"):
        return f"{parts[-2]} kernels"
    if PurePosixPath(name).stem.endswith("cases"):
        return "conformance"
    above = (x.startswith("frontend/") or is_entry(x, includes) for x in includes[name])
    return "entry" if not BELOW_THE_FRONT_END.fullmatch(parts[-1]) and any(above) else "call"


def is_entry(name, includes):
    return layer_of(name, includes) == "entry"


def faults(includes):
    for name, included in includes.items():
        for other in included:
            if other not in includes or str(PurePosixPath(name).parent / other) in includes:
                yield f"{name} must name {other} by its whole path, which nothing nearer may have"
            elif layer_of(other, includes) not in MAY_INCLUDE[layer_of(name, includes)]:
                yield f"{name} must not include {other}"
            elif name[:4] == other[:4] == "ops/" and name.split("/")[1] != other.split("/")[1]:
                yield f"{name} must not include {other}, of another operator"


def test_includes_point_one_way():
    assert list(faults(read_includes())) == []


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("gatherops/rope.h", "core/views.h"),
        ("core/parallel.cc", "cuda/runtime.h"),
        ("cuda/absent.cc", "ops/rope/call.h"),
        ("frontend/dispatcher.cc", "ops/rope/call.h"),
        ("ops/rope/call.h", "cuda/queue.h"),
        ("ops/rope/reference.cc", "frontend/checker.h"),
        ("ops/rope/rope.cc", "ops/attention/call.h"),
        ("ops/rope/cpu/rope.cc", "ops/rope/cuda/choose.h"),
        ("ops/rope/cpu/rope.cc", "choose.h"),
        ("ops/sparse/map/cuda/map.cu", "ops/sparse/map_checks.h"),
    ],
)
def test_a_planted_include_is_caught(name, other):
    includes = read_includes()
    includes[name].append(other)
    assert any(fault.startswith(name) and other in fault for fault in faults(includes))


FAMILIES = sorted(path.parent for path in (ROOT / "src/ops").rglob("call.h"))


@pytest.mark.parametrize("folder", FAMILIES, ids=lambda p: p.name)
def test_the_operators_look_alike(folder):
    wanted = ["reference.cc", "cpu/choose.cc", "cuda/choose.cc"]
    assert [name for name in wanted if not (folder / name).exists()] == []
