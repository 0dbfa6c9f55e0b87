"""One small U-Net, on each drop-in whose tensors carry a stride."""

import functools

import torch
from torch import nn

from gatherops.compat import _minkowski as ME
from gatherops.compat import _torchsparse, _torchsparse2
from gatherops.compat._torchsparse import nn as spnn
from gatherops.compat._torchsparse2 import nn as spnn2
from sparse_oracle import random_coords

LIBRARIES = ("MinkowskiEngine", "torchsparse 1.4", "torchsparse 2.1")


def cloud(rows):
    return torch.randn(rows, 3), random_coords(rows, (12, 12, 12))


class Network(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.library = library
        if library == "MinkowskiEngine":
            conv = functools.partial(ME.MinkowskiConvolution, dimension=3)
            up = functools.partial(ME.MinkowskiConvolutionTranspose, dimension=3)
            norm, relu = ME.MinkowskiBatchNorm, ME.MinkowskiReLU
        else:
            conv = spnn.Conv3d if library.endswith("1.4") else spnn2.Conv3d
            up, norm, relu = functools.partial(conv, transposed=True), spnn.BatchNorm, spnn.ReLU
        self.stem = nn.Sequential(conv(3, 4, 3), norm(4), relu())
        self.inner = nn.Sequential(
            nn.Sequential(conv(4, 4, 2, 2, bias=True), norm(4)),
            relu(),
            conv(4, 4, 3, 2),
            conv(4, 4, 3),
            up(4, 4, 3, 2),
            up(4, 4, 2, 2),
        )
        self.head = nn.Sequential(conv(8, 2, 1), norm(2), relu())
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                nn.init.uniform_(module.running_mean, -0.2, 0)
                nn.init.uniform_(module.running_var, 0.1, 0.5)

    def forward(self, features, coords):
        module = {".4": _torchsparse, ".1": _torchsparse2}.get(self.library[-2:], ME)
        coords = coords.roll(-1, 1) if module is _torchsparse else coords
        skip = self.stem(module.SparseTensor(features, coords))
        return self.head(module.cat([skip, self.inner(skip) + skip])).F
