"""The coordinate manager, which holds a network's sites under keys of (tensor stride, tag)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._ops.sparse.kernel_map import MAX_AXES, PerAxis, spatial_axes
from gatherops._torch import checks, private
from gatherops.compat._minkowski.cells import cells_of, corners_of
from gatherops.compat._minkowski.errors import UsageError
from gatherops.compat._minkowski.kernels import (
    KernelGenerator,
    MinkowskiAlgorithm,
    RegionType,
    convert_to_int_list,
    positive_per_axis,
)
from gatherops.compat._shared.strided_sites import Ints, StridedSites, floored_int32


class CoordinateMapKey:
    """Names one set of a manager's sites. Made from a number of columns, it is not yet set."""

    _is_set = True

    def __init__(self, tensor_stride: Sequence[int] | int, string_id: str = "") -> None:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo would put a key of its own making in a dict before it had set its members.
            private.graph_break()
        if isinstance(tensor_stride, int):
            self._is_set, tensor_stride = False, [-1] * (tensor_stride - 1)
        self._stride = tuple(checks.int_list("CoordinateMapKey", "tensor_stride", tensor_stride))
        self._tag = string_id

    def get_key(self) -> tuple[list[int], str]:
        return list(self._stride), self._tag

    def get_tensor_stride(self) -> list[int]:
        return list(self._stride)

    def get_coordinate_size(self) -> int:
        return 1 + len(self._stride)

    def is_key_set(self) -> bool:
        return self._is_set

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        """From a stride and a tag, or from a pair of them."""
        stride, tag = tensor_stride if string_id is None else (tensor_stride, string_id)
        self._stride, self._tag, self._is_set = tuple(stride), tag, True

    def _become(self, other: "CoordinateMapKey") -> None:
        self.set_key(other._stride, other._tag)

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
        if not 1 <= D <= MAX_AXES:
            raise ValueError(f"CoordinateManager: D must be from 1 to {MAX_AXES}, got {D}")
        self.D, self.minkowski_algorithm = D, minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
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

    def _get_coordinate_map_key(self, key: CoordinateMapKey | PerAxis) -> CoordinateMapKey:
        """A tensor stride stands for the first key that has it."""
        if isinstance(key, CoordinateMapKey):
            return key
        if not (keys := self.get_coordinate_map_keys(key)):
            raise UsageError(f"CoordinateManager: there are no sites of tensor stride {key}")
        return keys[0]

    def get_unique_coordinate_map_key(self, tensor_stride: PerAxis) -> tuple[list[int], str]:
        """A stride and a tag that no sites have yet."""
        return convert_to_int_list(tensor_stride, self.D), f"unique-{len(self._sites)}"

    def get_coordinates(self, key: CoordinateMapKey | PerAxis) -> Tensor:
        """A new `[N, 1 + D]`, int32."""
        return self._get(self._get_coordinate_map_key(key)).coords.clone()

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        """A copy of the points, `[N, 1 + D]`."""
        return self._fields[key].clone()

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        """The number of sites."""
        return self._get(coordinate_map_key).count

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

    origin_field = origin

    def _rows_by_sample(self, coords: Tensor) -> tuple[Tensor, list[Tensor]]:
        samples, batch = self._get(self.origin()).coords[:, 0].long(), coords[:, 0].long()
        counts = batch.bincount(minlength=int(samples[-1]) + 1 if len(samples) else 0)
        return samples, list(batch.argsort(stable=True).split(counts.tolist())) if len(
            counts
        ) else []

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The batch indices, and the rows of each number up to the highest of those."""
        return self._rows_by_sample(self._get(key).coords)

    def origin_field_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The same for a field's points."""
        return self._rows_by_sample(self._fields[key])

    def _cell_pairs(self, coords: Tensor, key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """The rows that lie in one of a key's cells, and the rows of those cells."""
        cells = sparse.find(
            self._get(key).coords, cells_of("CoordinateManager", coords, key._stride)
        )
        rows = (cells >= 0).nonzero()[:, 0]
        return rows, cells[rows]

    def stride_map(
        self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """The finer rows, and each one's coarser row."""
        return self._cell_pairs(self._get(in_key).coords, stride_key)

    def field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """The sites that points lie in, and those points."""
        return self._cell_pairs(self._fields[field_map_key], sparse_map_key)[::-1]

    def field_to_sparse_insert_and_map(
        self,
        field_map_key: CoordinateMapKey,
        sparse_tensor_stride: PerAxis,
        sparse_tensor_string_id: str = "",
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """Add the cells of a field. Returns their key, their first points and each point's cell."""
        stride = positive_per_axis("sparse", "tensor_stride", sparse_tensor_stride, self.D)
        cells = cells_of("sparse", self._fields[field_map_key], stride)
        key = self._insert(cells, stride, sparse_tensor_string_id, on_grid=True)
        self._point_rows[field_map_key, key] = self._merges[key][1]
        return key, self.get_field_to_sparse_map(field_map_key, key)

    def field_to_sparse_keys(self, field_map_key: CoordinateMapKey) -> list[CoordinateMapKey]:
        """The sites that were made of a field."""
        return [
            key for field, key in self._point_rows if field == field_map_key and key in self._merges
        ]

    def exists_field_to_sparse(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> bool:
        """Whether the sites were made of the field."""
        return sparse_map_key in self.field_to_sparse_keys(field_map_key)

    def get_field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """For sites that were made of a field: their first points, and each point's site."""
        if not self.exists_field_to_sparse(field_map_key, sparse_map_key):
            raise UsageError("get_field_to_sparse_map: the sites were not made of this field")
        return self._merges[sparse_map_key][0].clone(), self._point_rows[
            field_map_key, sparse_map_key
        ].clone()

    def _union(self, keys: Sequence[CoordinateMapKey]) -> tuple[CoordinateMapKey, Sequence[Tensor]]:
        """A new key for the sites of all the keys, and where each one's rows are among them."""
        stride = tuple(map(min, zip(*(key._stride for key in keys), strict=True)))
        parts = [self._get(key).coords for key in keys]
        united = self._insert(torch.cat(parts), stride, "merge", on_grid=False)
        return united, self._merges.pop(united)[1].split_with_sizes([x.shape[0] for x in parts])

    def union_map(
        self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey
    ) -> list[Tensor]:
        """Set `out_key` to the union. Returns each input's rows and theirs there, as `[2, N]`."""
        united, rows = self._union(in_keys)
        out_key._become(united)
        return [torch.stack([torch.arange(len(x), device=x.device), x]) for x in rows]

    def _corners(self, key: CoordinateMapKey, points: Tensor) -> tuple[Tensor, Tensor]:
        """`[N, 2^D]`: the rows around each point, or -1, and their multilinear weights."""
        corners, weights = corners_of("features_at_coordinates", points, key._stride)
        return sparse.find(self._get(key).coords, corners).view_as(weights), weights

    def interpolation_map_weight(self, key: CoordinateMapKey, samples: Tensor) -> list[Tensor]:
        """The pairs of a site and a point beside it, and their weights."""
        rows, weights = self._corners(key, samples)
        present = rows >= 0
        return [rows[present].int(), present.nonzero()[:, 0].int(), weights[present]]

    def _output_key(
        self, key: CoordinateMapKey, generator: KernelGenerator, transposed: bool
    ) -> CoordinateMapKey:
        """The sites after a layer."""
        fine = key._stride
        axes = list(zip(fine, generator.kernel_stride, strict=True))
        if transposed:
            if any(t % s for t, s in axes):
                raise UsageError(
                    f"a transposed layer's stride must divide the tensor stride, {list(fine)}, "
                    f"got {generator.kernel_stride}"
                )
            stride = fine = tuple(t // s for t, s in axes)
            if not generator.expand_coordinates and CoordinateMapKey(stride) in self._sites:
                return CoordinateMapKey(stride)
        elif generator.expand_coordinates:
            stride = tuple(map(math.prod, axes))
        else:
            return self.stride(key, generator.kernel_stride)
        return self._add(self._get(key).reached(generator._window(fine), stride), stride)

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
        in_key: CoordinateMapKey | PerAxis,
        out_key: CoordinateMapKey | PerAxis,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that has pairs, their input and output rows as int32 `[2, pairs]`."""
        in_key, out_key = map(self._get_coordinate_map_key, (in_key, out_key))
        if max(convert_to_int_list(kernel_size, self.D)) == 1 and region_offset is None:
            region_type = RegionType.HYPER_CUBE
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
        sizes = "".join(f"\n\t{key}: {sites.count} sites" for key, sites in self._sites.items())
        return f"CoordinateManager({sizes}\n)"
