"""gatherops in place of `mmcv._ext`."""

from gatherops.compat._mmcv import (
    boxes,
    build_info,
    deform_attn,
    focal_loss,
    images,
    points,
    sparse_conv,
    voxels,
)
from gatherops.compat._mmcv.boxes import *
from gatherops.compat._mmcv.build_info import *
from gatherops.compat._mmcv.deform_attn import *
from gatherops.compat._mmcv.focal_loss import *
from gatherops.compat._mmcv.images import *
from gatherops.compat._mmcv.points import *
from gatherops.compat._mmcv.sparse_conv import *
from gatherops.compat._mmcv.voxels import *

__all__: list[str] = []
__all__ += boxes.__all__
__all__ += build_info.__all__
__all__ += deform_attn.__all__
__all__ += focal_loss.__all__
__all__ += images.__all__
__all__ += points.__all__
__all__ += sparse_conv.__all__
__all__ += voxels.__all__

SERVES_ANY_NAME = True
# A compiled mmcv has these for every device, with more modes, and needs no torchvision.
THEIRS_FIRST = (*images.__all__, *build_info.__all__)
