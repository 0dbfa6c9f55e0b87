"""gatherops in place of Ascend's DrivingSDK."""

from gatherops.compat._mx_driving import boxes, deform_attn, images, points, sparse_conv, voxels
from gatherops.compat._mx_driving.boxes import *
from gatherops.compat._mx_driving.deform_attn import *
from gatherops.compat._mx_driving.images import *
from gatherops.compat._mx_driving.points import *
from gatherops.compat._mx_driving.sparse_conv import *
from gatherops.compat._mx_driving.voxels import *

__all__: list[str] = []
__all__ += boxes.__all__
__all__ += deform_attn.__all__
__all__ += images.__all__
__all__ += points.__all__
__all__ += sparse_conv.__all__
__all__ += voxels.__all__

SERVES_ANY_NAME = True
