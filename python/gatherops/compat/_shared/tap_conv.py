"""The convolution of MinkowskiEngine and TorchSparse, whose weight is one list of taps."""

from typing import ClassVar

import torch
from torch import Tensor

from gatherops import sparse
from gatherops.sparse._foldable import Foldable


def convolve(
    features: Tensor,
    kernel: Tensor,
    kmap: sparse.KernelMap | None,
    bias: Tensor | None,
    activation: str | None = None,
    *,
    groups: int = 1,
    is_reversed: bool = False,
) -> Tensor:
    """`kernel` is `[K, Cin / groups, Cout]`. Without a map it is a matrix, and rows keep apart.

    If it is reversed, the map's first axis runs fastest through its taps, and not its last.
    """
    bias = None if bias is None else bias.view(-1)
    if kmap is None:
        product = torch.nn.functional.linear(features, kernel.T, bias)
        return product.relu_() if activation else product
    sizes = kmap.kernel_size[::-1] if is_reversed else kmap.kernel_size
    weight = kernel.reshape(*sizes, -1, kernel.shape[-1])
    if is_reversed:
        weight = weight.permute(*reversed(range(len(sizes))), -2, -1)
    return sparse.conv(features, weight, kmap, bias, groups=groups, activation=activation)


class TapConvolution(Foldable):
    """A layer whose parameters are `kernel` and `bias`."""

    _weight_name: ClassVar[str] = "kernel"
    kernel: torch.nn.Parameter
