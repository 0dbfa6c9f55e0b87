"""The versions that we support, and what the older ones of torch lack."""

import sys
from typing import Any

import torch

from gatherops._torch import private

# The oldest and the newest versions that have been tested.
TESTED = {"torch": ("2.5", "2.16"), "transformers": ("5.17", "5.27")}


def is_tested(library: str, version: str) -> bool:
    """Whether a version lies within that range."""
    oldest, newest, given = (
        tuple(map(int, text.split(".")[:2])) for text in (*TESTED[library], version)
    )
    return oldest <= given <= newest


def tags(*names: str) -> list[torch.Tag]:
    """Those of these tags that this torch has. Its compiler does not need the others."""
    return [getattr(torch.Tag, name) for name in names if hasattr(torch.Tag, name)]


def _export_is_on_the_stack() -> bool:
    if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_compiling():
        return False
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.export._trace":
        frame = frame.f_back
    return frame is not None


@private.constant_when_compiled
def _torch_is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Dynamo has taken torch's own function to be true in `torch.compile` too, unless made to call it.
# Before torch 2.8, the answer is true only for `strict=False`.
is_exporting = (
    _torch_is_exporting if hasattr(torch.compiler, "is_exporting") else _export_is_on_the_stack
)


def may_hold(condition: Any) -> bool:
    """A condition on sizes, which counts as true where it depends on the data."""
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "guard_or_true"):
        return symbolic_shapes.guard_or_true(condition)
    return symbolic_shapes.guard_size_oblivious(condition)
