"""Fails if any module but `_torch/private.py` uses one of torch's private names."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOOR = ROOT / "python" / "gatherops" / "_torch" / "private.py"
_PRIVATE_PART = re.compile(r"^torch\b.*\._(?!_)")


def private_names(source: str) -> Iterator[tuple[int, str]]:
    """The line and the full name of each, through any alias that an import gives."""
    nodes = list(ast.walk(ast.parse(source)))
    imported: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imported[alias.asname or alias.name] = prefix + alias.name
                if _PRIVATE_PART.match(prefix + alias.name):
                    yield node.lineno, prefix + alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", path := ast.unparse(node)):
            first, _, rest = path.partition(".")
            name = f"{imported.get(first, first)}.{rest}"
            if node.attr.startswith("_") and _PRIVATE_PART.match(name):
                yield node.lineno, name


def main() -> int:
    """Print each use."""
    folders = (ROOT / folder for folder in ("python", "examples", "benchmarks"))
    uses = [
        f"{path.relative_to(ROOT)}:{line}: {name} must go through {DOOR.relative_to(ROOT)}"
        for folder in folders
        for path in sorted(folder.rglob("*.py"))
        if path != DOOR
        for line, name in private_names(path.read_text())
    ]
    print("\n".join(uses) or "torch's private names are all behind one door.")
    return int(bool(uses))


if __name__ == "__main__":
    sys.exit(main())
