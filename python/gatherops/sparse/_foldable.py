"""What `fuse` needs to know of a module, be it ours or a drop-in's."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gatherops._ops.sparse.conv import conv
from gatherops._ops.sparse.kernel_map import KernelMap


class Chain:
    """Marks a class whose own `forward` runs its children in turn, plain ones on the features."""


class RowWise:
    """Marks a class whose own `forward` only runs a plain layer on the features."""

    def _plain_layer(self) -> tuple[Any, Callable[..., Any]]:
        """That layer, and its `forward`. By default it is the next of this one's base classes."""
        owner = next(kind for kind in type(self).__mro__ if RowWise in kind.__bases__)
        return self, super(owner, self).forward.__func__  # type: ignore[arg-type]


class Foldable(torch.nn.Module):
    """A convolution, which can take over the BatchNorm and ReLU after it."""

    out_channels: int
    groups: int
    weight: torch.nn.Parameter
    bias: Tensor | None
    _weight_name: ClassVar[str] = "weight"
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
        return {self._weight_name, "bias"} <= self._parameters.keys() and all(
            method.__module__.startswith("gatherops.") for method in methods
        )

    def _scale_and_shift(self, scale: Tensor, shift: Tensor) -> None:
        """Make each output `output * scale + shift`, in new parameters."""
        stored = getattr(self, self._weight_name)
        weight = stored.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        self._outputs_last(weight).mul_(scale)
        bias = shift if self.bias is None else self.bias * scale + shift
        for name, value in {self._weight_name: weight, "bias": bias}.items():
            setattr(self, name, torch.nn.Parameter(value.to(stored.dtype), stored.requires_grad))
