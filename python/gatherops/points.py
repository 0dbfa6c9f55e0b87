"""Exact neighbours and samples of point clouds.

Rows are numbered through the whole batch, and a tie goes to the lower row. A point that is not
finite is never chosen.
"""

from gatherops._ops.points import ball_query, farthest_points, knn
from gatherops._public import name_publicly

__all__ = ["ball_query", "farthest_points", "knn"]

name_publicly(__name__)
