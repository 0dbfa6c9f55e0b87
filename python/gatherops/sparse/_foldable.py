"""What `fuse` needs to know of a module, be it ours or a drop-in's."""

import torch
from torch import Tensor

from gatherops._ops.sparse.conv import conv
from gatherops._ops.sparse.kernel_map import KernelMap


class Chain:
    """Marks a class whose own `forward` runs its children in turn, plain ones on the features."""


class Foldable(torch.nn.Module):
    """A convolution, which can take over the BatchNorm and ReLU after it."""

    out_channels: int
    groups: int
    weight: torch.nn.Parameter
    bias: Tensor | None
    _activation: str | None = None
    # The numbers of the layers that it has taken over.
    _folds: tuple[int, ...] = ()

    def _conv_parameters(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight as `[*kernel_size, Cin / groups, Cout]`, and the bias."""
        return self.weight, self.bias

    def _compute(self, features: Tensor, kmap: KernelMap) -> Tensor:
        weight, bias = self._conv_parameters(features)
        return conv(features, weight, kmap, bias, groups=self.groups, activation=self._activation)

    def _outputs_last(self, weight: Tensor) -> Tensor:
        """A view of a contiguous weight with the output channels on its last axis."""
        return weight

    def _can_fold(self) -> bool:
        """Not if a subclass computes something else, or the weight is made anew for each call."""
        methods = (getattr(type(self), name) for name in ("forward", "_compute"))
        return {"weight", "bias"} <= self._parameters.keys() and all(
            method.__module__.startswith("gatherops.") for method in methods
        )

    def _scale_and_shift(self, scale: Tensor, shift: Tensor) -> None:
        """Make each output `output * scale + shift`, in new parameters."""
        weight = self.weight.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        self._outputs_last(weight).mul_(scale)
        bias = shift if self.bias is None else self.bias * scale + shift
        dtype, learns = self.weight.dtype, self.weight.requires_grad
        self.weight = torch.nn.Parameter(weight.to(dtype), learns)
        self.bias = torch.nn.Parameter(bias.to(dtype), learns)
