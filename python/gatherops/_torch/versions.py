"""What older versions of torch lack, or have under another name."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def tags(*names: str) -> list[torch.Tag]:
    """Those of these tags that this torch has. Its compiler does not need the others."""
    return [getattr(torch.Tag, name) for name in names if hasattr(torch.Tag, name)]


def is_written(argument: Any) -> bool:
    """Whether an op writes to this argument of its schema."""
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _export_is_on_the_stack() -> bool:
    if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_compiling():
        return False
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.export._trace":
        frame = frame.f_back
    return frame is not None


def _run_while_tracing(question: Callable[[], bool]) -> Callable[[], bool]:
    """As `torch.compiler.assume_constant_result`, which would import the whole compiler."""

    def ask() -> bool:
        return question()

    ask._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return ask


# Dynamo has taken torch's own function to be true in `torch.compile` too, unless made to call it.
# Before torch 2.8, the answer is true only for `strict=False`.
is_exporting = (
    _run_while_tracing(torch.compiler.is_exporting)
    if hasattr(torch.compiler, "is_exporting")
    else _export_is_on_the_stack
)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import the whole compiler."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP

        def untraced(*inputs: Any) -> Any:
            return function(*inputs)

        frames.set_code_exec_strategy(untraced.__code__, frames._FrameExecStrategy(skip, skip))
        return untraced

    def unhooked(*inputs: Any) -> Any:
        hook = frames.set_eval_frame(None)
        try:
            return function(*inputs)
        finally:
            frames.set_eval_frame(hook)

    frames.skip_code(unhooked.__code__)  # type: ignore[attr-defined]
    return unhooked


def may_hold(condition: Any) -> bool:
    """A condition on sizes, which counts as true where it depends on the data."""
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "guard_or_true"):
        return symbolic_shapes.guard_or_true(condition)
    return symbolic_shapes.guard_size_oblivious(condition)
