"""The coordinate manager, which holds a network's sites under keys of (tensor stride, tag)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._ops.sparse.kernel_map import PerAxis, spatial_axes
from gatherops._torch import checks, private
from gatherops.compat._minkowski.kernels import KernelGenerator, RegionType, positive_per_axis
from gatherops.compat._shared.strided_sites import Ints, StridedSites, floored_int32


class CoordinateMapKey:
    """Names one set of a manager's sites."""

    def __init__(self, tensor_stride: Sequence[int], string_id: str = "") -> None:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo would put a key of its own making in a dict before it had set its members.
            private.graph_break()
        self._stride = tuple(checks.int_list("CoordinateMapKey", "tensor_stride", tensor_stride))
        self._tag = string_id

    def get_key(self) -> tuple[list[int], str]:
        return list(self._stride), self._tag

    def get_tensor_stride(self) -> list[int]:
        return list(self._stride)

    def get_coordinate_size(self) -> int:
        return 1 + len(self._stride)

    def is_key_set(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self.get_key() == other.get_key()

    def __hash__(self) -> int:
        return hash((self._stride, self._tag))

    def __repr__(self) -> str:
        return f"coordinate map key:{list(self._stride)}{self._tag and ':'}{self._tag}"


class CoordinateManager:
    """Holds sites and their kernel maps. The arguments after `D` change nothing here."""

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
    ) -> None:
        if not 1 <= D <= 4:
            raise ValueError(f"CoordinateManager: D must be from 1 to 4, got {D}")
        self.D = D
        self._sites: dict[CoordinateMapKey, StridedSites] = {}
        self._fields: dict[CoordinateMapKey, Tensor] = {}
        # What made each input's sites: its distinct rows, and each given row's site.
        self._merges: dict[CoordinateMapKey, tuple[Tensor, Tensor]] = {}
        # By the keys of a field and of sites: each point's row.
        self._point_rows: dict[tuple[CoordinateMapKey, CoordinateMapKey], Tensor] = {}
        self._inputs: list[Tensor] = []
        self._origin: CoordinateMapKey | None = None

    def _get(self, key: CoordinateMapKey) -> StridedSites:
        if key not in self._sites:
            raise ValueError(f"CoordinateManager: the key must be one of this manager's, got {key}")
        return self._sites[key]

    def _add(self, sites: StridedSites, stride: Ints, tag: str = "") -> CoordinateMapKey:
        """Under a new tag, if that one is taken."""
        key = CoordinateMapKey(stride, tag)
        if key in self._sites:
            key = CoordinateMapKey(stride, f"{tag}-{len(self._sites)}")
        self._sites[key] = sites
        return key

    def _checked(self, name: str, coordinates: Tensor) -> Tensor:
        checks.require_tensors(name, coordinates=coordinates)
        if spatial_axes(name, coordinates) != self.D:
            raise ValueError(
                f"{name}: coordinates must have shape [N, {1 + self.D}], "
                f"got {list(coordinates.shape)}"
            )
        return coordinates

    def _insert(self, coords: Tensor, stride: Ints, tag: str, on_grid: bool) -> CoordinateMapKey:
        first_rows, inverse = sparse.unique(coords)
        key = self._add(StridedSites.of(coords[first_rows], stride, on_grid=on_grid), stride, tag)
        self._merges[key] = first_rows, inverse
        return key

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """Add sites. Returns their key, the distinct rows, and each given row's site."""
        name = "insert_and_map"
        coords = floored_int32(name, self._checked(name, coordinates))
        stride = positive_per_axis(name, "tensor_stride", tensor_stride, self.D)
        key = self._insert(coords, stride, string_id, on_grid=False)
        self._note_input(self._sites[key].coords)
        first_rows, inverse = self._merges[key]
        return key, (first_rows.clone(), inverse.clone())

    def insert_field(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> CoordinateMapKey:
        """Add points, whose coordinates need not be whole."""
        name = "insert_field"
        key = CoordinateMapKey(
            positive_per_axis(name, "tensor_stride", tensor_stride, self.D), string_id
        )
        if key in self._fields:
            key = CoordinateMapKey(key._stride, f"{string_id}-{len(self._fields)}")
        points = self._checked(name, coordinates).detach()
        dtype = torch.float64 if points.dtype == torch.float64 else torch.float32
        self._fields[key] = points.to(dtype, copy=True)
        self._note_input(self._fields[key])
        return key

    def _note_input(self, coords: Tensor) -> None:
        self._inputs.append(coords)
        self._origin = None

    def get_coordinates(self, key: CoordinateMapKey) -> Tensor:
        """A new `[N, 1 + D]`, int32."""
        return self._get(key).coords.clone()

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        """A copy of the points, `[N, 1 + D]`."""
        return self._fields[key].clone()

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        """The number of sites."""
        return len(self._get(coordinate_map_key))

    def get_coordinate_map_keys(self, tensor_stride: PerAxis) -> list[CoordinateMapKey]:
        """The keys of one tensor stride."""
        stride = positive_per_axis(
            "get_coordinate_map_keys", "tensor_stride", tensor_stride, self.D
        )
        return [key for key in self._sites if key._stride == stride]

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: PerAxis, string_id: str = ""
    ) -> CoordinateMapKey:
        """The sites after a stride. Branches line up, as a key that exists keeps its rows."""
        steps = positive_per_axis("stride", "stride", stride, self.D)
        coarse = tuple(map(math.prod, zip(coordinate_map_key._stride, steps, strict=True)))
        key = CoordinateMapKey(coarse, string_id or coordinate_map_key._tag)
        if key not in self._sites:
            self._sites[key] = self._get(coordinate_map_key).floored(coarse)
        return key

    def origin(self) -> CoordinateMapKey:
        """A site (b, 0, ...) for each sample b, ascending, at a tensor stride of 0."""
        if self._origin is None:
            samples = torch.cat([coords[:, 0].int() for coords in self._inputs]).unique()
            coords = torch.nn.functional.pad(samples[:, None], (0, self.D))
            self._origin = self._add(StridedSites.of(coords, (1,) * self.D), (0,) * self.D)
        return self._origin

    def number_of_unique_batch_indices(self) -> int:
        """The number of samples."""
        return self.size(self.origin())

    def _samples_of(self, coords: Tensor) -> Tensor:
        """Each row's place among the origin's sites."""
        samples = self._get(self.origin()).coords[:, 0].contiguous()
        return torch.searchsorted(samples, coords[:, 0].int().contiguous())

    def _map(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        generator: KernelGenerator,
        transposed: bool,
        pooling: bool,
    ) -> sparse.KernelMap:
        fine, coarse = (out_key, in_key) if transposed else (in_key, out_key)
        kmap = self._get(fine).map_onto(self._get(coarse), generator._window(fine._stride, pooling))
        return kmap.inverse() if transposed else kmap

    def kernel_map(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that has pairs, their input and output rows as int32 `[2, pairs]`."""
        generator = KernelGenerator(
            kernel_size, stride, dilation, False, region_type, region_offset, dimension=self.D
        )
        in_rows, out_rows, taps = self._map(
            in_key, out_key, generator, is_transpose, is_pool
        ).pairs()
        if is_pool and generator.kernel_size == generator.kernel_stride:
            taps = torch.zeros_like(taps)  # A cell is one list.
        by_tap = (
            torch.stack([in_rows, out_rows]).int().split(taps.bincount(minlength=1).tolist(), 1)
        )
        return {tap: pairs for tap, pairs in enumerate(by_tap) if pairs.shape[1]}

    get_kernel_map = kernel_map

    def __repr__(self) -> str:
        sizes = "".join(f"\n\t{key}: {len(sites)} sites" for key, sites in self._sites.items())
        return f"CoordinateManager({sizes}\n)"
