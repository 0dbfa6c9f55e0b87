"""scikit-build-core's backend, whose sdists also hold the headers that a build would download."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_HERE = Path(__file__).parent
_FOR_AN_INSTALL = ("libhwy", "dlpack", "onnxruntime-cpp")


def _fetch_headers(folder: Path) -> None:
    pinned = re.findall(
        r"gatherops_fetch\(folder (\S+)\s+(\w+)", (_HERE / "Dependencies.cmake").read_text()
    )
    for package, sha256 in pinned:
        if (name := Path(package).stem).startswith(_FOR_AN_INSTALL):
            script = _HERE / "fetch_packages.py"
            subprocess.run([sys.executable, script, package, sha256, folder / "whole"], check=True)
            for part in ("include", "info/licenses"):
                shutil.copytree(folder / "whole" / part, folder / name / part)
            shutil.rmtree(folder / "whole")


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:  # type: ignore[no-redef]
    """The headers are in the source tree only while the archive is written."""
    folder = _HERE.parent / "third_party"
    if folder.exists():  # The tree is an sdist already.
        return build.build_sdist(sdist_directory, config_settings)
    folder.mkdir()
    try:
        _fetch_headers(folder)
        return build.build_sdist(sdist_directory, config_settings)
    finally:
        shutil.rmtree(folder)
