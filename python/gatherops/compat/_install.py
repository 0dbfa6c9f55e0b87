"""Makes other packages' names import our modules."""

import importlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from gatherops.compat._finder import DropIn

_SPCONV_PYTORCH = ("", ".conv", ".core", ".identity", ".modules", ".pool", ".tables")
_MINKOWSKI = """
    Broadcast ChannelwiseConvolution Common Convolution CoordinateManager Interpolation
    KernelGenerator Network Nonlinearity Normalization Ops Pooling Pruning SparseTensor Tensor
    TensorField Union
"""
_MX_MODULES = ("", ".sparse_conv", ".sparse_modules", ".sparse_structure")

# For each drop-in, what its modules import: the members in the `__all__` of one of ours.
_DROP_INS: dict[str, dict[str, str | None]] = {
    "MinkowskiEngine": {
        "MinkowskiEngine": "_minkowski",
        **{f"MinkowskiEngine.Minkowski{child}": "_minkowski" for child in _MINKOWSKI.split()},
        "MinkowskiEngine.MinkowskiFunctional": "_minkowski.functional",
        "MinkowskiEngine.modules": None,
        "MinkowskiEngine.modules.resnet_block": "_minkowski.resnet_block",
        **{
            f"MinkowskiEngine.utils{child}": "_minkowski.utils"
            for child in ("", ".collation", ".init", ".quantization")
        },
    },
    "MultiScaleDeformableAttention": {"MultiScaleDeformableAttention": "_mmcv.ms_deform_attn"},
    "flash_attn": {
        "flash_attn": "_flash_attn",
        "flash_attn.bert_padding": "_flash_attn.bert_padding",
        "flash_attn.flash_attn_interface": "_flash_attn.interface",
        "flash_attn.layers": None,
        "flash_attn.layers.rotary": "_flash_attn.rotary_layer",
        "flash_attn.ops": None,
        "flash_attn.ops.triton": None,
        "flash_attn.ops.triton.rotary": "_flash_attn.rotary",
        "flash_attn_2_cuda": "_flash_attn.extension",
    },
    "groundingdino._C": {"groundingdino._C": "_mmcv.ms_deform_attn"},
    "mmcv._ext": {"mmcv._ext": "_mmcv.extension"},
    "mx_driving": {
        "mx_driving": "_mx_driving",
        "mx_driving._C": "_mx_driving.extension",
        "mx_driving.fused": "_mx_driving",
        **{f"mx_driving.modules{child}": "_mx_driving" for child in _MX_MODULES},
        "mx_driving.spconv": "_mx_driving",
    },
    "spconv": {
        "spconv": "_spconv",
        "spconv.constants": "_spconv.constants",
        "spconv.core": "_spconv",
        "spconv.utils": "_spconv.utils",
        **{f"spconv.pytorch{child}": "_spconv.pytorch" for child in _SPCONV_PYTORCH},
        "spconv.pytorch.functional": "_spconv.functional",
        "spconv.pytorch.utils": "_spconv.utils",
    },
    "torchsparse": {
        "torchsparse": "_torchsparse",
        "torchsparse.nn": "_torchsparse.nn",
        "torchsparse.nn.functional": "_torchsparse.functional",
        "torchsparse.nn.modules": "_torchsparse.nn",
        "torchsparse.nn.utils": "_torchsparse.nn_utils",
        "torchsparse.operators": "_torchsparse.tensor",
        "torchsparse.tensor": "_torchsparse.tensor",
        **{
            f"torchsparse.utils{child}": "_torchsparse.utils"
            for child in ("", ".collate", ".quantize")
        },
    },
}
NAMES = tuple(_DROP_INS)
_CUMM = {"cumm": None, "cumm.tensorview": "_spconv.tensorview"}
TORCHSPARSE_VERSIONS = ("1.4",)
# How `run` names the version to the program's processes.
TORCHSPARSE_SETTING = "_GATHEROPS_TORCHSPARSE"
_INSTALLED: dict[str, DropIn] = {}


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


def _check_version(name: str, version: str | None) -> None:
    if version is not None and not isinstance(version, str):
        raise TypeError(f'compat.install: version must be a string such as "1.4", got {version!r}')
    if name != "torchsparse":
        if version is not None:
            raise ValueError(f"compat.install: only torchsparse takes a version, got {name!r}")
        return
    if version is None and _is_installed(name):
        return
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


def install(name: str, *, version: str | None = None) -> None:
    """From here on, make `import name` give the gatherops drop-in. A second call does nothing.

    A submodule or a member that the drop-in lacks comes from the library, if that is installed.

    Args:
        name: "MinkowskiEngine", "MultiScaleDeformableAttention", "flash_attn",
            "groundingdino._C", "mmcv._ext", "mx_driving", "spconv" or "torchsparse".
        version: For "torchsparse" alone: "1.4". By default it is that of an installed copy.

    Raises:
        ValueError: If there is no drop-in of that name and version, or the version is unknown.
        RuntimeError: If the real module is already imported, as code may already hold parts of it.
    """
    if not isinstance(name, str) or name not in _DROP_INS:
        raise ValueError(f"compat.install: name must be one of {list(_DROP_INS)}, got {name!r}")
    _check_version(name, version)
    loaded = sys.modules.get(name)
    if loaded is not None and not isinstance(getattr(loaded, "__loader__", None), DropIn):
        raise RuntimeError(
            f"compat.install: {name} is already imported; install the drop-in before that"
        )
    if loaded is None:
        sys.modules.pop(name, None)  # A None entry blocks the import.
    _drop_in(name).yields = False


def install_for_run(name: str, yields: bool, report: Callable[[str, bool], None]) -> None:
    """Install a drop-in, with the attributes of a `DropIn`."""
    if not _is_installed(name):
        drop_in = _drop_in(name)
        drop_in.yields, drop_in.report = yields, report


def _is_installed(name: str) -> bool:
    return _INSTALLED.get(name) in sys.meta_path


def _drop_in(name: str) -> DropIn:
    if _is_installed(name):
        return _INSTALLED[name]
    drop_in = _INSTALLED[name] = (_FlashAttn if name == "flash_attn" else DropIn)(_DROP_INS[name])
    sys.meta_path.insert(0, drop_in)
    if name == "spconv":  # The real one's tensors work too, and programs use it for more.
        sys.meta_path.insert(0, DropIn(_CUMM, yields=True))
    if name == "flash_attn":
        wrapt.register_post_import_hook(_claim_flash_attn, "transformers.utils.import_utils")
        # Each release of xformers refuses to import beside a flash_attn that is newer than itself.
        os.environ.setdefault("XFORMERS_IGNORE_FLASH_VERSION_CHECK", "1")
    if parent := name.rpartition(".")[0]:  # It is the user's Python code, if they have it.
        sys.meta_path.append(DropIn({parent: None}))
    return drop_in
