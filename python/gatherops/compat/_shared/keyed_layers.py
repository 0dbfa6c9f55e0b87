"""What the spconv and mx_driving drop-ins share: layers that name their maps by `indice_key`."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.conv import inputs_of_group, reset_uniform
from gatherops._ops.sparse.kernel_map import (
    PerAxis,
    can_be_cached,
    if_it_leads_to,
    kernel_sizes,
    layer_map,
    on_grids,
    per_axis,
)
from gatherops._torch.checkpoints import guarded
from gatherops.compat._shared.keyed_tensor import Record, SparseConvTensor
from gatherops.sparse._foldable import Chain, Foldable
from gatherops.sparse._tensor import apply_to_rows

_Record = Record  # Pickles of format version 1 look for it here.


class SparseModule(torch.nn.Module):
    """`SparseSequential` hands such a module the whole `SparseConvTensor`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: Any) -> bool:
    """Whether spconv counts a module among those that take a `SparseConvTensor`."""
    return isinstance(module, SparseModule) or hasattr(module, "_counts_as_sparse")


class SparseSequential(SparseModule, Chain):
    """Runs modules in turn. One that is not a `SparseModule` gets the features."""

    def __init__(self, *args: Any, **kwargs: torch.nn.Module) -> None:
        super().__init__()
        by_name = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in (*(args[0].items() if by_name else enumerate(args)), *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: torch.nn.Module, name: str | None = None) -> None:
        """Append a module, by default under its position."""
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise KeyError(f"SparseSequential: a module named {name!r} exists")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[index]

    def forward(self, input: Any) -> Any:
        """Apply each module."""
        for module in self._modules.values():
            assert module is not None
            if isinstance(input, SparseConvTensor) and not isinstance(module, SparseModule):
                input = input.replace_feature(apply_to_rows(module, input.features))
            else:
                input = module(input)
        return input


class KeyedLayer(SparseModule):
    """A layer with a window. A subclass gives `_compute`."""

    _spreads_taps = True

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        indice_key: Any,
        *,
        output_padding: PerAxis = 0,
        subm: bool = False,
        transposed: bool = False,
        inverse: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        kind = type(self).__name__
        self.ndim = ndim
        self.kernel_size = list(kernel_sizes(kind, kernel_size, ndim))
        self.stride = list(per_axis(kind, "stride", stride, ndim))
        self.padding = list(per_axis(kind, "padding", padding, ndim))
        self.dilation = list(per_axis(kind, "dilation", dilation, ndim))
        self.output_padding = list(per_axis(kind, "output_padding", output_padding, ndim))
        self.indice_key = indice_key
        self.subm, self.transposed, self.inverse = subm, transposed, inverse

    def _compute(self, features: Tensor, kmap: sparse.KernelMap) -> Tensor:
        raise NotImplementedError

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        """Apply the layer."""
        if not isinstance(input, SparseConvTensor):
            raise TypeError(
                f"{type(self).__name__}: input must be a SparseConvTensor, "
                f"got {type(input).__name__}"
            )
        output = input.shadow_copy()
        output.indice_dict = dict(input.indice_dict)
        kmap = self._partner_map(input).inverse() if self.inverse else self._own_map(output)
        output._features = guarded(self._compute(input.features, kmap))
        if not self.subm:
            assert kmap.out_shape is not None
            output.indices = same_indices.copy_of(kmap._out_coords)
            output.spatial_shape = list(kmap.out_shape)
        return output

    def _own_map(self, x: SparseConvTensor) -> sparse.KernelMap:
        """Finds or builds the map for `x`, and notes it there."""
        window: dict[str, Any] = {"dilation": tuple(self.dilation), "submanifold": self.subm}
        if not self.subm:  # Models give submanifold layers strides and paddings that mean nothing.
            window |= {"stride": tuple(self.stride), "padding": tuple(self.padding)}
        if self.transposed:
            window |= {"transposed": True, "output_padding": tuple(self.output_padding)}
        shape = tuple(int(size) for size in x.spatial_shape)
        settings = (shape, tuple(self.kernel_size), *window.items())
        if not self._spreads_taps and max(self.dilation) > 1:
            settings += (("spreads_taps", False),)

        keyed = x.indice_dict.get(self.indice_key)
        candidates = (keyed, x._recent_maps.get(settings))
        record = next((r for r in candidates if r and r.serves(settings, x.indices)), None)
        if record is None:
            record = Record(settings, self._new_map(x.indices, shape, window), self.subm)
            if can_be_cached(record.kmap, x.indices):
                x._recent_maps[settings] = record
        # A key that names a change of sites stays with it, for the inverse layer to find.
        if self.indice_key is not None and not (self.subm and keyed and not keyed.subm):
            x.indice_dict[self.indice_key] = record
        return record.kmap

    def _new_map(
        self, indices: Tensor, shape: tuple[int, ...], window: dict[str, Any]
    ) -> sparse.KernelMap:
        if not self._spreads_taps:
            window = window | {"dilation": 1}
        kmap = layer_map(indices, shape, self.kernel_size, **window, keep_repeats=True)
        if self.subm or max(self.dilation) == 1 or self.transposed != self._spreads_taps:
            return kmap
        # spconv sizes a transposed layer's grid without the dilation, and the SDK sizes its grid
        # with a dilation that its taps lack. Both drop the outputs beyond it.
        assert kmap.out_shape is not None
        extras = [(d - 1) * (k - 1) for k, d in zip(self.kernel_size, self.dilation, strict=True)]
        if self.transposed:
            sizes = [size - extra for size, extra in zip(kmap.out_shape, extras, strict=True)]
        else:
            axes = zip(shape, self.padding, self.kernel_size, extras, self.stride, strict=True)
            sizes = [(n + 2 * p - k - extra) // s + 1 for n, p, k, extra, s in axes]
        if min(sizes) < 1:
            raise ValueError(
                f"{type(self).__name__}: the window must leave outputs, got the grid {sizes}"
            )
        kept = kmap._out_coords[(kmap._out_coords[:, 1:] < indices.new_tensor(sizes)).all(1)]
        # Built backwards, as every output of a map has pairs, also where coordinates repeat.
        backwards: dict[str, Any] = window | {
            "transposed": not self.transposed,
            "output_padding": 0,
        }
        kmap = sparse.kernel_map(kept, None, self.kernel_size, **backwards, out_coords=indices)
        return on_grids(kmap.inverse(), shape, sizes)

    def _partner_map(self, x: SparseConvTensor) -> sparse.KernelMap:
        kind = type(self).__name__
        record: Record | None = x.indice_dict.get(self.indice_key)
        if record is None or record.subm:
            raise ValueError(
                f"{kind}: indice_key must name an earlier layer that is not submanifold, "
                f"got {self.indice_key!r}"
            )
        kmap = record.kmap
        if list(kmap.kernel_size) != self.kernel_size:
            raise ValueError(
                f"{kind}: kernel_size must be that of the layer {self.indice_key!r}, "
                f"{list(kmap.kernel_size)}, got {self.kernel_size}"
            )
        return if_it_leads_to(
            kmap,
            x.indices,
            f"{kind}: input must have the indices that the layer {self.indice_key!r} gave, "
            "in their order",
        )


class KeyedConvolution(Foldable, KeyedLayer):
    """Adds the parameters. A subclass may store the weight in another layout."""

    def _add_parameters(
        self, channels: tuple[int, int], groups: int, bias: bool, **placement: Any
    ) -> None:
        inputs_of_group(type(self).__name__, *channels, groups)
        self.in_channels, self.out_channels = channels
        self.groups = groups
        self.weight = torch.nn.Parameter(torch.empty(self._weight_shape(), **placement))
        self.register_parameter(
            "bias", torch.nn.Parameter(self.weight.new_empty(channels[1])) if bias else None
        )
        self.reset_parameters()

    def _weight_shape(self) -> tuple[int, ...]:
        return (*self.kernel_size, self.in_channels // self.groups, self.out_channels)

    def reset_parameters(self) -> None:
        """Draw the parameters as `torch.nn.Conv3d` does."""
        reset_uniform(
            self.in_channels // self.groups * math.prod(self.kernel_size), self.weight, self.bias
        )

    def extra_repr(self) -> str:
        """The layer's settings."""
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, indice_key={self.indice_key!r}"
            f"{', with ReLU' if self._activation else ''}"
        )
