"""Python runs this at the start of each process under `python -m gatherops run`.

It installs a drop-in when its name is first looked for, so other processes load no torch.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_ANNOUNCED = "_GATHEROPS_ANNOUNCED"


def _announce(name: str) -> None:
    """Once for a process and those that it starts."""
    announced = os.environ.get(_ANNOUNCED, "")
    if name in _NAMES and name not in announced.split():
        os.environ[_ANNOUNCED] = f"{announced} {name}"
        print(f"gatherops: standing in for {name}", file=sys.stderr, flush=True)


class _Installer:
    def __init__(self) -> None:
        self._waiting = set(_NAMES)

    def _install(self, name: str) -> Any:
        """Returns the finder that then serves it, or None if it is not for us to install."""
        if name not in self._waiting or importlib.util.find_spec("gatherops") is None:
            return None
        self._waiting.remove(name)
        from gatherops.compat import _install

        return _install.install_and_report(name, _announce)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        # A compiled mmcv has many operators that we lack.
        if name == "mmcv._ext" and PathFinder.find_spec(name, path):
            return None
        finder = self._install("spconv" if name == "cumm" else name)
        return finder.find_spec(name, path) if finder else None

    def find_distributions(self, context: Any = None) -> Sequence[Any]:
        asked = (getattr(context, "name", None) or "").replace("-", "_") == "flash_attn"
        finder = self._install("flash_attn") if asked else None
        return finder.find_distributions(context) if finder else []


_NAMES = os.environ.get("_GATHEROPS_DROP_INS", "").split()
sys.meta_path.insert(0, _Installer())

# This file hides the environment's own of the same name.
_elsewhere = [path for path in sys.path if Path(path) != Path(__file__).parent]
if (_hidden := PathFinder.find_spec("sitecustomize", _elsewhere)) and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
