"""The deformable convolutions and the focal loss of `mx_driving`. All are differentiable."""

from collections.abc import Sequence

from torch import Tensor

from gatherops._ops.sparse.kernel_map import per_axis
from gatherops._torch import checks
from gatherops.compat._shared.focal_loss import focal_loss
from gatherops.compat._shared.images import deform_conv

__all__ = [
    "DeformConv2dFunction",
    "ModulatedDeformConv2dFunction",
    "deform_conv2d",
    "modulated_deform_conv2d",
    "sigmoid_focal_loss",
]


def modulated_deform_conv2d(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    deformable_groups: int = 1,
) -> Tensor:
    """The shapes imply both numbers of groups. As in the SDK, the bias is not added."""
    named = {"stride": stride, "padding": padding, "dilation": dilation}
    window = [per_axis("deform_conv2d", name, value, 2) for name, value in named.items()]
    return deform_conv(x, offset, weight, mask, None, window)


def deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    deformable_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """The same without a mask."""
    return modulated_deform_conv2d(x, offset, None, weight, None, stride, padding, dilation)


class DeformConv2dFunction:
    """Called like the SDK's autograd function."""

    apply = staticmethod(deform_conv2d)


class ModulatedDeformConv2dFunction:
    """Called like the SDK's autograd function."""

    apply = staticmethod(modulated_deform_conv2d)


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """A mean is over the rows, after the sum over the classes."""
    divisors = {"none": None, "sum": 1, "mean": len(input)}
    divisor = checks.choice("sigmoid_focal_loss", "reduction", reduction, divisors)
    loss = focal_loss(input, target, weight, gamma, alpha)
    return loss if divisor is None else loss.sum() / divisor
