"""Starts the hooks where Python reads no `.pth` file of ours, as after `pip install --target`."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

# A launcher may also start a Python that has no gatherops.
if importlib.util.find_spec("_gatherops_run"):
    importlib.import_module("_gatherops_run")

# This file hides the environment's own of the same name.
_elsewhere = [path for path in sys.path if Path(path) != Path(__file__).parent]
if (_hidden := PathFinder.find_spec("sitecustomize", _elsewhere)) and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
