"""Makes other packages' names import our modules."""

import importlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import wrapt

from gatherops.compat._finder import DropIn
from gatherops.compat._tables import DROP_INS, TORCHSPARSE, Part

NAMES = (*DROP_INS, "torchsparse")
# These are the user's Python packages, and only the extensions inside them are ours.
TOOLBOXES = ("mmdet3d", "pcdet")
TORCHSPARSE_VERSIONS = tuple(TORCHSPARSE)
# How `run` names the version to the program's processes.
TORCHSPARSE_SETTING = "_GATHEROPS_TORCHSPARSE"
_INSTALLED: dict[str, list[DropIn]] = {}


class _FlashAttnDistribution(importlib.metadata.Distribution):
    """What libraries look for before they import `flash_attn`."""

    def read_text(self, filename: str) -> str | None:
        version = importlib.import_module("gatherops.compat._flash_attn").__version__
        return {
            "METADATA": f"Metadata-Version: 2.1\nName: flash-attn\nVersion: {version}\n",
            "top_level.txt": "flash_attn\n",
        }.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _FlashAttn(DropIn):
    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        name = getattr(context, "name", None)
        asked = name is None or re.sub(r"[-_.]+", "-", name).lower() == "flash-attn"
        return [_FlashAttnDistribution()] if asked and self.sources and not self.yields else []


def _claim_flash_attn(import_utils: Any) -> None:
    """It lists the distributions once, perhaps before ours was among them."""
    cached = getattr(import_utils, "_package_distribution_mapping", None)
    known = cached() if cached else getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", {})
    known["flash_attn"] = ["flash-attn"]


def installed_version(name: str) -> tuple[int, ...] | None:
    """The first two numbers of a library's version. Its distribution may be `spconv-cu120`."""
    for distribution in importlib.metadata.distributions():
        if re.fullmatch(rf"{name}(_cu\d+)?", (distribution.name or "").replace("-", "_"), re.I):
            return tuple(map(int, re.findall(r"\d+", distribution.version)[:2]))
    return None


def torchsparse_version(named: str | None) -> str | None:
    """The one that is named, or else that of an installed copy."""
    version = named or os.environ.get(TORCHSPARSE_SETTING)
    numbers = version.split(".")[:2] if version else installed_version("torchsparse")
    return ".".join(map(str, numbers)) if numbers else None


def _parts(name: str, version: str | None) -> list[Part]:
    if version is not None and not isinstance(version, str):
        raise TypeError(f'compat.install: version must be a string such as "1.4", got {version!r}')
    if name != "torchsparse":
        if version is not None:
            raise ValueError(f"compat.install: only torchsparse takes a version, got {name!r}")
        return DROP_INS[name]
    in_use = next(
        (
            x
            for x in TORCHSPARSE.values()
            if _is_installed(name) and _INSTALLED[name][0].sources is x.sources
        ),
        None,
    )
    if version is None and in_use is not None:
        return [in_use]
    if (chosen := torchsparse_version(version)) is None:
        raise ValueError(
            "compat.install: TorchSparse 1.4 and 2.1 read the same coordinates differently, so "
            'name the one that the program is written for: install("torchsparse", version="1.4"), '
            "or python -m gatherops run --torchsparse 1.4"
        )
    if chosen not in TORCHSPARSE_VERSIONS:
        raise ValueError(
            f"compat.install: the version of torchsparse must be one of {TORCHSPARSE_VERSIONS}, "
            f"got {chosen!r}{'' if version else ' from the installed copy'}"
        )
    if in_use not in (None, TORCHSPARSE[chosen]):
        raise RuntimeError("compat.install: another version of torchsparse is installed already")
    return [TORCHSPARSE[chosen]]


def install(name: str, *, version: str | None = None) -> None:
    """From here on, make `import name` give the gatherops drop-in. A second call does nothing.

    A submodule or a member that the drop-in lacks comes from the library, if that is installed.

    Args:
        name: "MinkowskiEngine", "MultiScaleDeformableAttention", "flash_attn",
            "groundingdino._C", "mmcv._ext", "mx_driving", "pointops", "spconv", "torch_cluster",
            "torch_scatter" or "torchsparse". "mmdet3d" and "pcdet" mean the extensions inside them.
        version: For "torchsparse" alone: "1.4" or "2.1". By default, that of an installed copy.

    Raises:
        ValueError: If there is no drop-in of that name and version, or the version is unknown.
        RuntimeError: If the real module is already imported, as code may already hold parts of it.
    """
    if not isinstance(name, str) or name not in NAMES:
        raise ValueError(f"compat.install: name must be one of {list(NAMES)}, got {name!r}")
    parts = _parts(name, version)
    modules = [next(iter(part.sources)) for part in parts if _is_replaced(part)]
    for module in modules:
        loaded = sys.modules.get(module)
        if loaded is not None and not isinstance(getattr(loaded, "__loader__", None), DropIn):
            raise RuntimeError(
                f"compat.install: {module} is already imported; install the drop-in before that"
            )
    for module in modules:
        if sys.modules.get(module) is None:
            sys.modules.pop(module, None)  # A None entry blocks the import.
    for drop_in in _drop_ins(name, parts):
        drop_in.yields = False


def install_for_run(name: str, yields: bool, report: Callable[[bool], None]) -> None:
    """Install a drop-in, with the attributes of a `DropIn`."""
    if not _is_installed(name):
        for drop_in in _drop_ins(name, _parts(name, None)):
            drop_in.yields, drop_in.report = yields, report


def _is_served(part: Part) -> bool:
    return not (part.without_gpu and torch.cuda.device_count())


def _is_replaced(part: Part) -> bool:
    return _is_served(part) and not (part.yields or part.comes_last)


def _is_installed(name: str) -> bool:
    return name in _INSTALLED and _INSTALLED[name][0] in sys.meta_path


def _drop_ins(name: str, parts: list[Part]) -> list[DropIn]:
    """The finders of the parts that need not yield."""
    if _is_installed(name):
        return _INSTALLED[name]
    kind = _FlashAttn if name == "flash_attn" else DropIn
    _INSTALLED[name] = [kind(part.sources) for part in parts if _is_replaced(part)]
    yielding = [DropIn(part.sources, yields=True) for part in parts if part.yields]
    for drop_in in _INSTALLED[name] + yielding:
        sys.meta_path.insert(0, drop_in)
    sys.meta_path.extend(DropIn(part.sources) for part in parts if part.comes_last)
    if name == "flash_attn":
        wrapt.register_post_import_hook(_claim_flash_attn, "transformers.utils.import_utils")
        # Each release of xformers refuses to import beside a flash_attn that is newer than itself.
        os.environ.setdefault("XFORMERS_IGNORE_FLASH_VERSION_CHECK", "1")
    if parent := name.rpartition(".")[0]:  # It is the user's Python code, if they have it.
        sys.meta_path.append(DropIn({parent: None}))
    return _INSTALLED[name]
