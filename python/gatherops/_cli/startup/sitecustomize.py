"""Python runs this at the start of each process under `python -m gatherops run`.

It installs a drop-in when its name is first looked for, so other processes load no torch.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_ANNOUNCED = "_GATHEROPS_ANNOUNCED"
_PART_OF = {"cumm": "spconv", "flash_attn_2_cuda": "flash_attn"}
# Python adds the program's own folder later.
_LIBRARY_FOLDERS = {Path(folder).resolve() for folder in sys.path}


class _VersionUnknownError(ValueError, ModuleNotFoundError):
    """A program that can do without the library catches this as it does its absence."""


def _announce(name: str, message: str) -> None:
    """Once for a process and those that it starts."""
    announced = os.environ.get(_ANNOUNCED, "")
    if name in _NAMES and name not in announced.split():
        os.environ[_ANNOUNCED] = f"{announced} {name}"
        print(f"gatherops: {message}", file=sys.stderr, flush=True)


def _is_the_programs(package: Path) -> bool:
    """Whether it lies with the program, or in a folder that the program put on the path."""
    folder, start = package.parent.resolve(), Path(sys.path[0]).resolve()
    return folder not in _LIBRARY_FOLDERS or folder in (Path.cwd(), start, *start.parents)


def _is_imported() -> bool:
    """Whether an import called the finder that asks, and not code that only looks."""
    return sys._getframe(3).f_code.co_name == "_find_and_load_unlocked"


class _Installer:
    def __init__(self) -> None:
        self._waiting = set(_NAMES)

    def _install(self, name: str, path: Sequence[str] | None) -> bool:
        """Returns whether this call has installed it."""
        if name not in self._waiting or importlib.util.find_spec("gatherops") is None:
            return False
        found = PathFinder.find_spec(name, path)
        file = Path(found.origin) if found and found.origin else None
        # A compiled mmcv has many operators that we lack, and no library is one Python file.
        if file and (name == "mmcv._ext" or (file.suffix == ".py" and file.stem != "__init__")):
            return False
        reason = json.loads(os.environ["_GATHEROPS_YIELDS"]).get(name)
        if file and file.stem == "__init__" and _is_the_programs(file.parent):
            reason = "the program has its own"
        self._waiting.remove(name)
        from gatherops.compat import _install

        def report(module: str, is_ours: bool) -> None:
            what = f"standing in for {module}" if is_ours else f"leaving {module}, as {reason}"
            _announce(module, what)

        _install.install_for_run(name, reason is not None, report)
        return True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        unversioned = name == "torchsparse" and not os.environ.get("_GATHEROPS_TORCHSPARSE")
        if unversioned or not self._install(_PART_OF.get(name, name), path):
            return None
        return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)

    def find_distributions(self, context: Any = None) -> Sequence[Any]:
        asked = (getattr(context, "name", None) or "").replace("-", "_") == "flash_attn"
        if not (asked and self._install("flash_attn", None)):
            return []
        from importlib.metadata import distributions

        return list(distributions(context=context))


class _VersionAsker:
    """The last finder, so it hears only of what nothing else serves."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "torchsparse" and name in _NAMES and _is_imported():
            raise _VersionUnknownError(
                "torchsparse is not installed, and its versions 1.4 and 2.1 read the same "
                "coordinates differently, so name the one that the program is written for: "
                "python -m gatherops run --torchsparse 1.4"
            )


_NAMES = os.environ.get("_GATHEROPS_DROP_INS", "").split()
sys.meta_path.insert(0, _Installer())
sys.meta_path.append(_VersionAsker())

# This file hides the environment's own of the same name.
_elsewhere = [path for path in sys.path if Path(path) != Path(__file__).parent]
if (_hidden := PathFinder.find_spec("sitecustomize", _elsewhere)) and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
