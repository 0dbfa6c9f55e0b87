"""spconv's convolution and pooling layers.

`algo`, `fp32_accum` and `large_kernel_fast_algo` choose among spconv's kernels, and mean nothing
here: sums are always in float32.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.kernel_map import PerAxis
from gatherops.compat._shared.keyed_layers import KeyedConvolution, KeyedLayer
from gatherops.compat._shared.keyed_tensor import SparseConvTensor


def _refuse_voxel_count(layer: object, record_voxel_count: bool) -> None:
    if record_voxel_count:
        raise NotImplementedError(f"{type(layer).__name__}: record_voxel_count is not supported")


class SparseConvolution(KeyedConvolution):
    """The base of every convolution. Its weight is `[Cout, *kernel_size, Cin / groups]`."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _refuse_voxel_count(self, record_voxel_count)
        super().__init__(
            ndim,
            kernel_size,
            stride,
            padding,
            dilation,
            indice_key,
            output_padding=output_padding,
            subm=subm,
            transposed=transposed,
            inverse=inverse,
            name=name,
        )
        self.algo, self.fp32_accum = algo, fp32_accum
        self.conv1x1 = math.prod(self.kernel_size) == 1 and (subm or math.prod(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(
                f"{type(self).__name__}: padding must be 0 with one tap and stride 1, "
                f"got {self.padding}"
            )
        self._add_parameters((in_channels, out_channels), groups, bias, device=device, dtype=dtype)

    def _weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, *self.kernel_size, self.in_channels // self.groups)

    def _conv_parameters(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.weight.movedim(0, -1), self.bias

    def _outputs_last(self, weight: Tensor) -> Tensor:
        if self.conv1x1 and self.groups == 1:
            # spconv reads a single tap's memory as [Cin, Cout], and checkpoints were trained so.
            return weight.reshape(self.in_channels, self.out_channels)
        return weight.movedim(0, -1)

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        """Apply the layer, and add the features of `add_input`, which has the output's rows."""
        output = self._convolved(input)
        if add_input is None:
            return output
        message = f"{type(self).__name__}: add_input must have the output's indices"
        added = same_indices.if_equal(
            add_input.features, add_input.indices, output.indices, message
        )
        return output.replace_feature(output.features + added)

    def _convolved(self, input: SparseConvTensor) -> SparseConvTensor:
        if not (self.conv1x1 and isinstance(input, SparseConvTensor)):
            return super().forward(input)
        if self.groups == 1:
            features = torch.nn.functional.linear(
                input.features, self._outputs_last(self.weight).T, self.bias
            )
        else:
            columns = input.features[..., None], self.weight.flatten(1)[..., None]
            features = torch.nn.functional.conv1d(*columns, self.bias, groups=self.groups)[..., 0]
        return input.replace_feature(features.relu_() if self._activation else features)


class _Conv(SparseConvolution):
    _ndim: ClassVar[int]
    _transposed: ClassVar[bool] = False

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
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation)
        super().__init__(
            *sizes,
            groups,
            bias,
            transposed=self._transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _SubMConv(SparseConvolution):
    _ndim: ClassVar[int]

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
        algo: Any = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation)
        super().__init__(
            *sizes,
            groups,
            bias,
            True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class _InverseConv(SparseConvolution):
    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Any,
        bias: bool = True,
        algo: Any = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (self._ndim, in_channels, out_channels, kernel_size)
        super().__init__(
            *sizes,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class _Pool(KeyedLayer):
    _ndim: ClassVar[int]
    _function: ClassVar[Callable[[Tensor, sparse.KernelMap], Tensor]]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Any = None,
        algo: Any = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        _refuse_voxel_count(self, record_voxel_count)
        stride = kernel_size if stride is None else stride
        super().__init__(self._ndim, kernel_size, stride, padding, dilation, indice_key, name=name)

    def _compute(self, features: Tensor, kmap: sparse.KernelMap) -> Tensor:
        return type(self)._function(features, kmap)


_KINDS: dict[str, tuple[type, dict[str, Any]]] = {
    "SparseConv": (_Conv, {}),
    "SparseConvTranspose": (_Conv, {"_transposed": True}),
    "SparseInverseConv": (_InverseConv, {}),
    "SubMConv": (_SubMConv, {}),
    "SparseMaxPool": (_Pool, {"_function": sparse.max_pool}),
    "SparseAvgPool": (_Pool, {"_function": sparse.avg_pool}),
}
# SparseConv1d to SparseAvgPool4d.
LAYERS = {
    f"{kind}{ndim}d": type(
        f"{kind}{ndim}d", (base,), {"_ndim": ndim, "__module__": __name__, **fields}
    )
    for kind, (base, fields) in _KINDS.items()
    for ndim in (1, 2, 3, 4)
}
globals().update(LAYERS)  # Where pickle looks for them.
