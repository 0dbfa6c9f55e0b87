"""Rotated boxes: overlaps, non-maximum suppression, and the points inside them.

A box is `(x, y, length, width, angle)`, or `(x, y, z, length, width, height, angle)`, about its
centre. The angle is in radians, and the length lies along (cos, sin).
"""

from gatherops._ops.boxes import contains, first_containing, intersection, iou, nms
from gatherops._public import name_publicly

__all__ = ["contains", "first_containing", "intersection", "iou", "nms"]

name_publicly(__name__)
