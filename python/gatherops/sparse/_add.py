"""The sum of sparse tensors."""

from gatherops._ops.sparse.lookup import add_rows
from gatherops.sparse._tensor import SparseTensor


def add(*tensors: SparseTensor) -> SparseTensor:
    """Sum tensors on one grid whose sites may differ. Differentiable.

    The result has each site once, in first-seen order.
    """
    if not tensors or not all(isinstance(x, SparseTensor) for x in tensors):
        kinds = [type(x).__name__ for x in tensors]
        raise TypeError(f"sparse.add: the arguments must be one or more SparseTensors, got {kinds}")
    if any(x.spatial_shape != tensors[0].spatial_shape for x in tensors):
        shapes = [x.spatial_shape for x in tensors]
        raise ValueError(f"sparse.add: the tensors must have one spatial_shape, got {shapes}")
    features, coords = add_rows(
        "sparse.add", [x.features for x in tensors], [x.coords for x in tensors]
    )
    sizes = [x._sites.batch_size for x in tensors]
    batch_size = None if None in sizes else max(size or 0 for size in sizes)
    return SparseTensor(features, coords, tensors[0].spatial_shape, batch_size)
