"""A street, as a spinning LiDAR sees it."""

import math

import torch
from torch import Tensor

_SENSOR_HEIGHT = 1.8
_BEAMS, _STEPS = 80, 2400
# How many, their half sizes, how far they stand from the road's middle, and how deep rays enter.
_OBJECTS = (
    (36, (2.2, 0.9, 0.8), (3.0, 14.0), 0.02),  # Cars.
    (26, (7.0, 5.0, 5.0), (22.0, 50.0), 0.04),  # Buildings.
    (40, (0.15, 0.15, 3.0), (8.0, 20.0), 0.02),  # Poles.
    (30, (1.5, 1.5, 2.0), (10.0, 30.0), 0.5),  # Bushes.
)


def simulated_scan() -> Tensor:
    """`[N, 4]` from a spinning sensor in a street.

    Its voxels have about as many neighbours as a real scan's. Uniformly random ones have almost
    none, and would make a misleading benchmark.
    """
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, count: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, generator=generator)

    # Beams crowd round the horizon.
    spread = torch.linspace(-1, 0.55, _BEAMS)
    up, turn = torch.meshgrid(
        0.14 * spread + 0.28 * spread**5, torch.arange(_STEPS) * math.tau / _STEPS, indexing="ij"
    )
    rays = torch.stack([up.cos() * turn.cos(), up.cos() * turn.sin(), up.sin()], -1).view(-1, 3)
    distance = torch.where(rays[:, 2] < 0, -_SENSOR_HEIGHT / rays[:, 2], math.inf)
    roughness = torch.full_like(distance, 0.02)
    for count, half_size, offsets, depth in _OBJECTS:
        half = torch.tensor(half_size)
        for index in range(count):
            side = uniform(*offsets) * (-1) ** index
            centre = torch.cat([uniform(-52, 52), side, half[2:] - _SENSOR_HEIGHT])
            near, far = (centre - half) / rays, (centre + half) / rays
            enters, leaves = torch.minimum(near, far).amax(1), torch.maximum(near, far).amin(1)
            hit = (enters > 0) & (enters < leaves) & (enters < distance)
            distance, roughness = enters.where(hit, distance), roughness.masked_fill(hit, depth)
    distance += roughness * torch.randn(len(rays), generator=generator)
    points = torch.cat([rays * distance[:, None], uniform(0, 1, len(rays))[:, None]], dim=1)
    return points[distance.isfinite()]
