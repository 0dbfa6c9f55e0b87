"""Python imports this at the start of each process under `python -m gatherops run`.

It acts only when a name that we serve is first looked for, so other processes load no torch.
"""

import importlib
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_SETTINGS = json.loads(os.environ["_GATHEROPS_RUN"])
_NAMES = _SETTINGS["drop_ins"]
# Modules that bring a drop-in of another name. We have little of torch_cluster, so a program that
# can do without it must not find it.
_BRINGS = {
    "MinkowskiEngineBackend": "MinkowskiEngine",
    "cumm": "spconv",
    "flash_attn_2_cuda": "flash_attn",
    "pointcept": "torch_cluster",
}
# These are the user's Python packages, and only the extensions inside them are ours.
_TOOLBOXES = ("mmdet3d", "pcdet")


class _VersionUnknownError(ValueError, ModuleNotFoundError):
    """A program that can do without the library catches this as it does its absence."""


def _folders() -> set[Path]:
    return {Path(folder).resolve() for folder in sys.path}


def _is_imported() -> bool:
    """Whether an import called the finder that asks, and not code that only looks."""
    return sys._getframe(3).f_code.co_name == "_find_and_load_unlocked"


def _after_torch(_: Any) -> None:
    # If gatherops itself is importing torch, its own hook comes later.
    if "gatherops" not in sys.modules:
        importlib.import_module("gatherops")


def _after_gatherops(_: Any) -> None:
    importlib.import_module("gatherops._running").start()


class _Installer:
    def __init__(self) -> None:
        self._waiting = set(_NAMES)
        self._is_hooked = False
        self._library_folders = _folders()

    def _is_the_programs(self, package: Path) -> bool:
        """Whether it lies with the program, or in a folder that the program put on the path."""
        folder, start = package.parent.resolve(), Path(sys.path[0]).resolve()
        return folder not in self._library_folders or folder in (Path.cwd(), start, *start.parents)

    def _hook(self) -> bool:
        self._is_hooked = True
        import wrapt

        wrapt.register_post_import_hook(_after_torch, "torch")
        wrapt.register_post_import_hook(_after_gatherops, "gatherops")
        return True

    def _install(self, name: str, path: Sequence[str] | None) -> bool:
        """Returns whether this call has installed it."""
        if name not in self._waiting:
            return False
        found = None if name in _TOOLBOXES else PathFinder.find_spec(name, path)
        file = Path(found.origin) if found and found.origin else None
        # No library is one Python file. What lies inside a library is not the program's.
        if file and file.suffix == ".py" and file.stem != "__init__" and name != "mmcv._ext":
            return False
        self._waiting.remove(name)
        from gatherops._running import drop_ins

        is_its_own = bool(file and file.stem == "__init__" and self._is_the_programs(file.parent))
        drop_ins.install(name, is_its_own)
        return True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        if name == "sitecustomize":  # Every .pth file is read, and the program's folder is to come.
            self._library_folders = _folders()
        if name in ("torch", "gatherops"):
            has_changed = not self._is_hooked and self._hook()
        elif name == "torch_cluster" or (name == "torchsparse" and not _SETTINGS["torchsparse"]):
            has_changed = False
        else:
            has_changed = self._install(_BRINGS.get(name, name), path)
        if not has_changed:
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
                "python -m gatherops run --torchsparse 1.4, or 2.1"
            )


sys.meta_path.insert(0, _Installer())
sys.meta_path.append(_VersionAsker())
