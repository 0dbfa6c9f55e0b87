"""TorchSparse's settings for convolutions. `kmap_mode` and `downsample_mode` change results."""

import enum
from typing import Any

from gatherops._torch import checks

__all__ = [
    "ConvMode",
    "Dataflow",
    "clear_global_conv_config",
    "get_conv_mode",
    "get_default_conv_config",
    "get_downsample_mode",
    "get_global_conv_config",
    "get_kmap_mode",
    "set_conv_mode",
    "set_downsample_mode",
    "set_global_conv_config",
    "set_kmap_mode",
]

ConvMode = enum.Enum("ConvMode", "mode0 mode1 mode2", start=0)
Dataflow = enum.Enum("Dataflow", "ImplicitGEMM GatherScatter FetchOnDemand CodedCSR", start=0)
_CHOICES = {
    "kmap_mode": {"hashmap_on_the_fly": True, "hashmap": False},
    "downsample_mode": {"spconv": False, "minkowski": True},
}


class AttributeDict(dict[str, Any]):
    """A dict whose items are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def copy(self) -> "AttributeDict":
        """Of the same kind."""
        return AttributeDict(self)


class _Global:
    # As in TorchSparse, there is one default, so an edit of it reaches every layer.
    default = AttributeDict(
        dataflow=Dataflow.ImplicitGEMM,
        ifsort=False,
        kmap_mode="hashmap_on_the_fly",
        downsample_mode="spconv",
        split_mask_num=1,
        split_mask_num_bwd=3,
        epsilon=0.0,
        mm_thresh=0,
        FOD_fusion=True,
    )
    chosen: Any = None
    # TorchSparse keeps these three too, and its convolution reads only the config.
    conv_mode, kmap_mode, downsample_mode = ConvMode.mode0, "hashmap_on_the_fly", "spconv"


def meaning(name: str, value: Any) -> bool:
    """Whether a `kmap_mode` is "hashmap_on_the_fly", or a `downsample_mode` "minkowski"."""
    return checks.choice("torchsparse", name, value, _CHOICES[name])


def mode_in(config: Any, name: str) -> bool:
    """`meaning` of a setting in a layer's config, or else in the global or the default one."""
    config = _Global.chosen if config is None else config
    return meaning(name, getattr(_Global.default if config is None else config, name))


def get_default_conv_config(conv_mode: Any = None, training: bool = False) -> AttributeDict:
    """The one default config."""
    return _Global.default


def get_global_conv_config() -> Any:
    """The config of layers that have none, if one is set."""
    return _Global.chosen


def set_global_conv_config(conv_config: Any) -> None:
    """Its missing settings get their defaults."""
    conv_config.update({k: v for k, v in _Global.default.items() if k not in conv_config})
    _Global.chosen = conv_config


def clear_global_conv_config() -> None:
    """Go back to the default."""
    _Global.chosen = None


def get_conv_mode() -> ConvMode:
    """What was last set."""
    return _Global.conv_mode


def set_conv_mode(conv_mode: ConvMode | int) -> None:
    """It changes no result."""
    _Global.conv_mode = ConvMode(conv_mode)


def get_kmap_mode() -> str:
    """What was last set."""
    return _Global.kmap_mode


def set_kmap_mode(kmap_mode: str) -> None:
    """It changes no result."""
    meaning("kmap_mode", kmap_mode)
    _Global.kmap_mode = kmap_mode


def get_downsample_mode() -> str:
    """What was last set."""
    return _Global.downsample_mode


def set_downsample_mode(downsample_mode: str) -> None:
    """It changes no result."""
    meaning("downsample_mode", downsample_mode)
    _Global.downsample_mode = downsample_mode
