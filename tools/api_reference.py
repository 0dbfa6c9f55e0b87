"""Writes docs/api.md from the signatures and docstrings of the public Python API."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
_MODULES = ("", ".sparse", ".sparse.nn", ".onnx", ".compat.mmcv", ".compat.vllm", ".compat")
_MADE_BY_CALLS = ("KernelMap", "Patch")
_SECTIONS = re.compile(r"^(Args|Attributes|Returns|Raises):\n", re.MULTILINE)
_HEAD = """\
# Python API reference

`make api-reference` generates this page from the docstrings. The C and C++ APIs are
documented in their [headers](../include/gatherops)."""


def _signature(name: str, member: Any) -> str:
    """Without annotations, which the descriptions repeat."""
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    text = f"{name}{inspect.Signature(shown)}"
    return "```text\n" + textwrap.fill(text, 100, subsequent_indent="    ") + "\n```"


def _described(member: Any) -> Iterator[str]:
    summary, *parts = _SECTIONS.split(inspect.cleandoc(member.__doc__ or ""))
    yield summary.strip()
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        text = textwrap.dedent(body).strip()
        if title == "Returns":
            yield f"Returns: {' '.join(text.split())}"
            continue
        entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", text))
        verb = "Raises " if title == "Raises" else ""
        yield "\n".join(f"- {verb}`{name}`: {meaning}" for name, _, meaning in entries)


def _is_ours(member: Any) -> bool:
    return str(getattr(member, "__module__", "")).startswith("gatherops")


def _entry(name: str, member: Any) -> Iterator[str]:
    yield f"### {name}"
    if name not in _MADE_BY_CALLS and (not inspect.isclass(member) or _is_ours(member.__init__)):
        yield _signature(name, member)
    yield from _described(member)
    for key in vars(member) if inspect.isclass(member) else ():
        part = getattr(member, key, None)
        if key.startswith("_") or key == "forward":
            continue
        if isinstance(part, property):
            yield f"`{name}.{key}`: {next(_described(part))}"
        elif inspect.isroutine(part) and _is_ours(part):
            yield _signature(f"{name}.{key}", part)
            yield from _described(part)


def text() -> str:
    """The whole page."""
    blocks, listed = [_HEAD], set()
    for suffix in _MODULES:
        module = import_module(f"gatherops{suffix}")
        blocks += [f"## {module.__name__}", *_described(module)]
        for name in module.__all__:
            member = getattr(module, name)
            if not inspect.ismodule(member) and member not in listed:
                listed.add(member)
                blocks += _entry(name, member)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
