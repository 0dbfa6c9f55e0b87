"""Makes other packages' names import our modules."""

import importlib
import importlib.metadata
import re
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from gatherops._import_hooks import when_imported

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
    "MultiScaleDeformableAttention": {"MultiScaleDeformableAttention": "_ms_deform_attn"},
    "flash_attn": {
        "flash_attn": "_flash_attn",
        "flash_attn.bert_padding": "_flash_attn.bert_padding",
        "flash_attn.flash_attn_interface": "_flash_attn.interface",
        "flash_attn.layers": None,
        "flash_attn.layers.rotary": "_flash_attn.rotary_layer",
        "flash_attn.ops": None,
        "flash_attn.ops.triton": None,
        "flash_attn.ops.triton.rotary": "_flash_attn.rotary",
    },
    "groundingdino._C": {"groundingdino._C": "_ms_deform_attn"},
    "mmcv._ext": {"mmcv._ext": "_mmcv_ext"},
    "mx_driving": {
        "mx_driving": "_mx_driving",
        "mx_driving._C": "_mx_driving_c",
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


class _Finder(MetaPathFinder, Loader):
    """Serves names from our modules; a source of None serves an empty package."""

    def __init__(self) -> None:
        self.sources: dict[str, str | None] = {}
        self.report: Callable[[str], None] = lambda _: None

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.sources:
            return None
        is_package = self.sources[fullname] is None or bool(self._children(fullname))
        return ModuleSpec(fullname, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        # Code reaches them as attributes, such as `spconv.constants`. A member of the same name
        # wins.
        for child in self._children(module.__name__):
            importlib.import_module(child)
        if source_name := self.sources[module.__name__]:
            source = importlib.import_module(f"gatherops.compat.{source_name}")
            module.__doc__ = source.__doc__
            vars(module).update({name: getattr(source, name) for name in source.__all__})
        self.report(module.__name__)

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        name = getattr(context, "name", None)
        asked = name is None or re.sub(r"[-_.]+", "-", name).lower() == "flash-attn"
        return [_FlashAttnDistribution()] if asked and "flash_attn" in self.sources else []

    def _children(self, parent: str) -> list[str]:
        return [name for name in self.sources if name.rpartition(".")[0] == parent]


_AHEAD_OF_REAL_PACKAGES = _Finder()
# `groundingdino` and `mmcv` are the user's Python code and stay theirs; this serves absent ones.
_BEHIND_REAL_PACKAGES = _Finder()


def _claim_flash_attn(import_utils: Any) -> None:
    """It lists the distributions once, perhaps before ours was among them."""
    cached = getattr(import_utils, "_package_distribution_mapping", None)
    known = cached() if cached else getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", {})
    known["flash_attn"] = ["flash-attn"]


def install(name: str) -> None:
    """From here on, make `import name` give the gatherops drop-in. A second call does nothing.

    Args:
        name: "MinkowskiEngine", "MultiScaleDeformableAttention", "flash_attn",
            "groundingdino._C", "mmcv._ext", "mx_driving", "spconv" or "torchsparse".

    Raises:
        ValueError: If there is no drop-in of that name.
        RuntimeError: If the real module is already imported, as code may already hold parts of it.
    """
    if not isinstance(name, str) or name not in _DROP_INS:
        raise ValueError(f"compat.install: name must be one of {list(_DROP_INS)}, got {name!r}")
    loaded = sys.modules.get(name)
    if loaded is not None and getattr(loaded, "__loader__", None) is not _AHEAD_OF_REAL_PACKAGES:
        raise RuntimeError(
            f"compat.install: {name} is already imported; install the drop-in before that"
        )
    if loaded is None:
        sys.modules.pop(name, None)  # A None entry blocks the import.

    _AHEAD_OF_REAL_PACKAGES.sources |= _DROP_INS[name]
    if name == "spconv" and "cumm" not in sys.modules:  # The real one's tensors work too.
        _AHEAD_OF_REAL_PACKAGES.sources |= _CUMM
    if name == "flash_attn":
        when_imported("transformers.utils.import_utils", _claim_flash_attn)
    if _AHEAD_OF_REAL_PACKAGES not in sys.meta_path:
        sys.meta_path.insert(0, _AHEAD_OF_REAL_PACKAGES)
    if parent := name.rpartition(".")[0]:
        _BEHIND_REAL_PACKAGES.sources[parent] = None
        if _BEHIND_REAL_PACKAGES not in sys.meta_path:
            sys.meta_path.append(_BEHIND_REAL_PACKAGES)


def install_and_report(name: str, report: Callable[[str], None]) -> MetaPathFinder:
    """Install a drop-in, and return its finder. `report` hears of each module that is imported."""
    _AHEAD_OF_REAL_PACKAGES.report = report
    install(name)
    return _AHEAD_OF_REAL_PACKAGES
