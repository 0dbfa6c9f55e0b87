"""What tensors on the same coordinates share: their kernel maps, and where they came from."""

import copy
from typing import Any

import torch
from torch import Tensor

from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.kernel_map import (
    KernelMap,
    can_be_cached,
    if_it_leads_to,
    layer_map,
    same_pairs,
)
from gatherops._torch.containers import register_node, same_objects

# Earlier sites, and the map that led from them.
Origin = tuple["Sites", KernelMap]
# A state that is updated step after step would otherwise keep every map that it has been through.
_MOST_ORIGINS = 32


class Sites:
    """Coordinates on a grid. Those of a sum have the origins of both terms."""

    def __init__(
        self,
        coords: Tensor,
        shape: tuple[int, ...],
        batch_size: int | None,
        origins: tuple[Origin, ...] = (),
    ) -> None:
        self.coords = coords
        self.shape = shape
        self.batch_size = batch_size
        self.origins = origins
        self._maps: dict[tuple[Any, ...], KernelMap] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "origin" in state:  # Format version 1 had at most one.
            origin = vars(self).pop("origin")
            self.origins = () if origin is None else (origin,)

    def map(self, **settings: Any) -> KernelMap:
        """The kernel map for these settings, built once unless the coordinates are edited."""
        key = tuple(settings.items())
        kmap = self._maps.get(key)
        if kmap is not None and same_indices.are_still_equal(self.coords, kmap._in_coords):
            return kmap
        kmap = layer_map(self.coords, self.shape, **settings)
        if can_be_cached(kmap, self.coords):
            self._maps[key] = kmap
        return kmap

    def after(self, kmap: KernelMap) -> "Sites":
        """The output sites of one of this object's maps."""
        assert kmap.out_shape is not None
        coords = same_indices.copy_of(kmap._out_coords)
        return Sites(coords, kmap.out_shape, self.batch_size, _most_recent(((self, kmap),)))

    def equals(self, other: "Sites") -> bool:
        """Whether both have the same coordinates, in the same order."""
        return self.shape == other.shape and (
            self.coords is other.coords or same_indices.are_equal(self.coords, other.coords)
        )

    def join(self, other: "Sites") -> "Sites":
        """Sites that know all that two equal ones do, whichever comes first."""
        if other is self:
            return self
        new = [x for x in other.origins if not any(same_objects(x, y) for y in self.origins)]
        sizes = [size for size in (self.batch_size, other.batch_size) if size is not None]
        batch_size = max(sizes) if sizes else None
        joined = Sites(self.coords, self.shape, batch_size, _most_recent((*self.origins, *new)))
        joined._maps = self._maps
        return joined

    def before(self, layer: str, kernel_size: tuple[int, ...]) -> Origin:
        """The origin that an inverse layer goes back to."""
        if not self.origins:
            raise ValueError(
                f"{layer}: input must come from a layer that changed the sites, and be one of "
                f"the last {_MOST_ORIGINS} such changes"
            )
        fitting = [origin for origin in self.origins if origin[1].kernel_size == kernel_size]
        if not fitting:
            sizes = " or ".join(sorted({str(kmap.kernel_size) for _, kmap in self.origins}))
            raise ValueError(
                f"{layer}: kernel_size must be that of the layer it undoes, {sizes}, "
                f"got {kernel_size}"
            )
        earlier, kmap = fitting[0]
        for sites, other_map in fitting[1:]:
            if not (earlier.equals(sites) and same_pairs(kmap, other_map)):
                raise ValueError(
                    f"{layer}: input must come from one change of sites, but is a sum of tensors "
                    "from different ones; choose with a.with_features(a.features + b.features)"
                )
            earlier = earlier.join(sites)
        kmap = if_it_leads_to(
            kmap,
            self.coords,
            f"{layer}: input must have the coordinates that the layer which it undoes gave",
        )
        if not same_indices.are_still_equal(earlier.coords, kmap._in_coords):
            coords = same_indices.copy_of(kmap._in_coords)
            earlier = Sites(coords, earlier.shape, earlier.batch_size, earlier.origins)
        return earlier, kmap


def _most_recent(origins: tuple[Origin, ...]) -> tuple[Origin, ...]:
    """As many whole steps back as `_MOST_ORIGINS` allows. Part of a step could mislead `before`."""
    if torch.compiler.is_compiling():
        return origins
    kept: set[Sites] = set()  # Those whose own origins stay.
    step = {sites for sites, _ in origins}
    count = len(origins)
    if count > _MOST_ORIGINS:
        return ()
    while step and (count := count + sum(len(sites.origins) for sites in step)) <= _MOST_ORIGINS:
        kept |= step
        step = {earlier for sites in step for earlier, _ in sites.origins} - kept
    if not step:
        return origins
    # Other tensors may hold the same sites, and go further back from them.
    copies = {sites: copy.copy(sites) for sites in kept | step}
    for sites, own in copies.items():
        own.origins = tuple((copies[x], kmap) for x, kmap in sites.origins if sites in kept)
    return tuple((copies[sites], kmap) for sites, kmap in origins)


def _rebuild(source: Sites | None, settings: Any, coords: Tensor, origins: Any) -> Sites:
    unchanged = (
        source is not None
        and coords is source.coords
        and all(same_objects(a, b) for a, b in zip(origins, source.origins, strict=True))
    )
    return source if source and unchanged else Sites(coords, *settings, origins)  # type: ignore[call-arg]


register_node(
    Sites,
    "gatherops.sparse.Sites",
    ("coords", "origins"),
    lambda sites: (sites.shape, sites.batch_size),
    _rebuild,
)
torch.serialization.add_safe_globals([Sites])
