"""gatherops in place of the deformable attention and sparse convolution of Ascend's DrivingSDK."""

from typing import Any, ClassVar

from torch import Tensor

from gatherops._deform_attn import deform_attn
from gatherops.compat._keyed_layers import KeyedConvolution, SparseModule, SparseSequential
from gatherops.compat._keyed_tensor import SparseConvTensor
from gatherops.sparse._kernel_map import PerAxis

__all__ = [
    "SparseConv3d",
    "SparseConvTensor",
    "SparseInverseConv3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
    "multi_scale_deformable_attn",
]


def multi_scale_deformable_attn(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Return the output, `[B, Q, M * D]`. Differentiable."""
    return deform_attn(
        value,
        value_spatial_shapes,
        sampling_locations,
        attention_weights,
        level_start_index=value_level_start_index,
    )


class _Convolution(KeyedConvolution):
    """Its weight is `[kD, kH, kW, Cin, Cout]`, in either mode."""

    _kind: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        mode: str = "mmcv",
    ) -> None:
        if mode not in ("mmcv", "spconv"):
            raise ValueError(
                f"{type(self).__name__}: mode must be 'mmcv' or 'spconv', got {mode!r}"
            )
        super().__init__(3, kernel_size, stride, padding, dilation, indice_key, **self._kind)
        self.mode = mode
        self._add_parameters((in_channels, out_channels), groups, bias)


class SparseConv3d(_Convolution):
    """A convolution with an output wherever an input lies in the window."""


class SubMConv3d(_Convolution):
    """A convolution whose outputs lie on its inputs' sites."""

    _kind: ClassVar = {"subm": True}


class SparseInverseConv3d(_Convolution):
    """Goes back to the input rows of the layer with the same `indice_key`."""

    _kind: ClassVar = {"inverse": True}
