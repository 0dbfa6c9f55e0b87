"""Drop-ins for the compiled extensions that research code imports."""

from gatherops._public import name_publicly
from gatherops.compat import mmcv, vllm
from gatherops.compat._install import install

__all__ = ["install", "mmcv", "vllm"]

name_publicly(__name__)
