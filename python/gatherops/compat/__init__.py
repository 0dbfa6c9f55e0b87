"""Drop-ins for the compiled extensions that research code imports."""

from gatherops.compat import mmcv, vllm
from gatherops.compat._install import install
from gatherops.compat.mmcv import (
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)
from gatherops.compat.vllm import rotary_embedding

__all__ = [
    "MultiScaleDeformableAttnFunction",
    "install",
    "mmcv",
    "multi_scale_deformable_attn_pytorch",
    "rotary_embedding",
    "vllm",
]
