"""The samples of the point operators."""

import torch

import geometry_oracle
from gatherops import points
from samples import Sample


def samples():
    cloud = {"points": torch.rand(12, 3) * 4, "point_offsets": torch.tensor([0, 5, 12])}
    both = cloud | {"queries": torch.rand(4, 3) * 4, "query_offsets": torch.tensor([0, 1, 4])}
    ball = both | {"radius": 3.0, "k": 3, "min_radius": 0.5}
    return {
        "points.knn": Sample(
            points.knn, geometry_oracle.knn, both | {"k": 3}, ("points", "queries")
        ),
        "points.ball_query": Sample(points.ball_query, geometry_oracle.ball_query, ball),
        "points.farthest_points": Sample(
            points.farthest_points, geometry_oracle.farthest_points, cloud | {"count": 6}
        ),
    }
