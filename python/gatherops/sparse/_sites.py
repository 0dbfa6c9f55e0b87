"""What tensors on the same coordinates share: their kernel maps, and where they came from."""

from typing import Any

import torch
from torch import Tensor

from gatherops.sparse._containers import register_node, same_objects
from gatherops.sparse._kernel_map import KernelMap, can_be_cached, kernel_map, same_pairs

# Earlier sites, and the map that led from them.
Origin = tuple["Sites", KernelMap]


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
        """The kernel map for these settings, built once."""
        key = tuple(settings.items())
        if key in self._maps:
            return self._maps[key]
        kmap = kernel_map(self.coords, self.shape, **settings)
        if can_be_cached(kmap, self.coords):
            self._maps[key] = kmap
        return kmap

    def after(self, kmap: KernelMap) -> "Sites":
        """The output sites of one of this object's maps."""
        assert kmap.out_coords is not None
        assert kmap.out_shape is not None
        return Sites(kmap.out_coords, kmap.out_shape, self.batch_size, ((self, kmap),))

    def equals(self, other: "Sites") -> bool:
        """Whether both have the same coordinates, in the same order."""
        return self.shape == other.shape and (
            self.coords is other.coords or torch.equal(self.coords, other.coords)
        )

    def join(self, other: "Sites") -> "Sites":
        """Sites that know all that two equal ones do, whichever comes first."""
        if other is self:
            return self
        new = [x for x in other.origins if not any(same_objects(x, y) for y in self.origins)]
        sizes = [size for size in (self.batch_size, other.batch_size) if size is not None]
        batch_size = max(sizes) if sizes else None
        joined = Sites(self.coords, self.shape, batch_size, (*self.origins, *new))
        joined._maps = self._maps
        return joined

    def before(self, layer: str, kernel_size: tuple[int, ...]) -> Origin:
        """The origin that an inverse layer goes back to."""
        if not self.origins:
            raise ValueError(f"{layer}: input must come from a layer that changed the sites")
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
        return earlier, kmap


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
