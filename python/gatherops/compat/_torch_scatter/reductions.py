"""What all of torch_scatter's functions come to.

TorchScript cannot read our Python, so each of these is also an op that dissolves into its calls.
"""

import torch
from torch import Tensor

from gatherops import sparse
from gatherops.compat._shared import groups

__all__ = ["broadcast"]

_TORCH_NAMES = {"sum": "sum", "mean": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_LIBRARY = torch.library.Library("gatherops_scatter", "DEF")


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` expanded to the shape of `other`. A vector lies along `dim`."""
    leading = [1] * (dim % other.dim()) if src.dim() == 1 else [1][:0]
    trailing = [1] * (other.dim() - len(leading) - src.dim())
    return src.reshape(leading + list(src.shape) + trailing).expand(other.shape)


def _line_of(index: Tensor, dim: int) -> Tensor | None:
    """A broadcast index as a vector, if it varies along no other axis."""
    axes = [axis for axis in range(index.dim()) if axis != dim]
    if not index.numel() or any(index.shape[axis] > 1 and index.stride(axis) for axis in axes):
        return None
    line = index[tuple(slice(None) if axis == dim else 0 for axis in range(index.dim()))]
    return line - (line < 0).int()  # Our kernels skip -1, which torch_scatter refuses.


def _as_rows(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(dim, 0).reshape(tensor.shape[dim], -1)


def _from_rows(rows: Tensor, like: Tensor, dim: int) -> Tensor:
    return rows.view(len(rows), *like.movedim(dim, 0).shape[1:]).movedim(0, dim).contiguous()


def _resized(src: Tensor, dim: int, size: int) -> list[int]:
    return [size if axis == dim else length for axis, length in enumerate(src.shape)]


def _counts(index: Tensor, dim: int, size: int) -> Tensor:
    """Each group's number of terms, with the axes that the index is broadcast along left at 1."""
    for axis in range(index.dim()):
        if axis != dim and index.shape[axis] and not index.stride(axis):
            index = index.narrow(axis, 0, 1)
    return index.new_zeros(_resized(index, dim, size)).scatter_add_(
        dim, index, torch.ones_like(index)
    )


def _divided(sums: Tensor, counts: Tensor, rounding: str) -> Tensor:
    mode = None if sums.is_floating_point() else rounding
    return sums.div(counts.clamp(min=1), rounding_mode=mode).to(sums.dtype)


def _reduced(src: Tensor, index: Tensor, dim: int, size: int, how: str, rounding: str) -> Tensor:
    line = _line_of(index, dim)
    if line is not None and src.is_floating_point() and how != "mul":
        rows = sparse.scatter(_as_rows(src, dim), line, num_rows=size, reduce=how)
        return _from_rows(rows, src, dim)
    start = src.new_full(_resized(src, dim, size), int(how == "mul"))
    if how not in ("max", "min"):
        total = start.scatter_reduce(dim, index, src, _TORCH_NAMES[how])
        return _divided(total, _counts(index, dim, size), rounding) if how == "mean" else total
    # torch shares the gradient of a tie, and torch_scatter gives it to the first.
    best = start.scatter_reduce(dim, index, src.detach(), _TORCH_NAMES[how], include_self=False)
    padded = torch.cat([src, src.new_zeros(_resized(src, dim, 1))], dim)
    return padded.gather(dim, groups.winners(src, index, best, dim))


def _reduce(
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    how: str,
    rounding: str,
    wants_places: bool,
) -> tuple[Tensor, Tensor]:
    """The reduction, which includes `out`, and if wanted where each extreme came from."""
    how = "sum" if how == "add" else how
    if how not in _TORCH_NAMES:
        raise ValueError(f"torch_scatter: reduce must be among {list(_TORCH_NAMES)}, got {how!r}")
    if not -src.dim() <= dim < src.dim():
        raise ValueError(f"torch_scatter: dim must be an axis of {list(src.shape)}, got {dim}")
    if index.is_floating_point():
        raise TypeError(f"torch_scatter: index must hold integers, got {index.dtype}")
    dim %= src.dim()
    if out is not None:
        size = out.shape[dim]
    elif size is None:
        size = int(index.max()) + 1 if index.numel() else 0
    index = broadcast(index.long(), src, dim)
    adds_out_first = out is not None and how == "mean"
    result = _reduced(src, index, dim, size, "sum" if adds_out_first else how, rounding)
    places = groups.winners(src, index, result, dim) if wants_places else index.new_empty(0)
    if out is None:
        return result, places
    if how in ("max", "min"):
        wins = (result > out if how == "max" else result < out) & (_counts(index, dim, size) > 0)
        places = places.masked_fill(~wins, src.shape[dim]) if wants_places else places
        return out.copy_(torch.where(wins, result, out)), places
    total = out.clone() * result if how == "mul" else out + result
    if adds_out_first:
        total = _divided(total, _counts(index, dim, size), rounding)
    return out.copy_(total), places


def _segments(indptr: Tensor, length: int) -> Tensor:
    """Each element's segment. Those before the first or after the last go to one more."""
    if not indptr.shape[-1]:
        return indptr.new_zeros((*indptr.shape[:-1], length))
    elements = torch.arange(length, device=indptr.device).expand(*indptr.shape[:-1], -1)
    passed = torch.searchsorted(indptr.long().contiguous(), elements.contiguous(), right=True)
    return (passed - 1) % indptr.shape[-1]


def _reduce_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None, how: str, wants_places: bool
) -> tuple[Tensor, Tensor]:
    """The same for segments, but `out` is overwritten."""
    dim, size = indptr.dim() - 1, max(indptr.shape[-1] - 1, 0)
    index = _segments(indptr, src.shape[dim])
    result, places = _reduce(src, index, dim, None, size + 1, how, "trunc", wants_places)
    result = result.narrow(dim, 0, size).contiguous()
    places = places.narrow(dim, 0, size).contiguous() if wants_places else places
    return result if out is None else out.copy_(result), places


def _gather_coo(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    dim = index.dim() - 1
    shape = _resized(src, dim, index.shape[-1])
    index = index.long().reshape(*index.shape, *[1] * (src.dim() - dim - 1)).expand(shape)
    if (line := _line_of(index, dim)) is not None and src.is_floating_point() and src.numel():
        result = _from_rows(sparse.gather(_as_rows(src, dim), line), src, dim)
    else:
        result = src.gather(dim, index)
    return result if out is None else out.copy_(result)


def _gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    dim = indptr.dim() - 1
    if out is not None:
        length = out.shape[dim]
    else:
        length = int(indptr.flatten()[-1]) if indptr.numel() else 0
    index = _segments(indptr, length)
    result = _gather_coo(torch.cat([src, src.new_zeros(_resized(src, dim, 1))], dim), index, None)
    if out is None:
        return result
    return out.copy_(torch.where(broadcast(index < src.shape[dim], out, dim), result, out))


for _schema, _kernel in {
    "reduce(Tensor src, Tensor index, int dim, Tensor(a!)? out, SymInt? size, str how, "
    "str rounding, bool wants_places) -> (Tensor, Tensor)": _reduce,
    "reduce_csr(Tensor src, Tensor indptr, Tensor(a!)? out, str how, bool wants_places) "
    "-> (Tensor, Tensor)": _reduce_csr,
    "gather_coo(Tensor src, Tensor index, Tensor(a!)? out) -> Tensor": _gather_coo,
    "gather_csr(Tensor src, Tensor indptr, Tensor(a!)? out) -> Tensor": _gather_csr,
}.items():
    _LIBRARY.impl(_LIBRARY.define(_schema), _kernel, "CompositeImplicitAutograd")
