"""The samples of the lookups."""

import torch

import sparse_oracle
from gatherops import sparse
from samples import Sample


def found(coords, queries):
    rows = coords.tolist()
    return torch.tensor([rows.index(query) if query in rows else -1 for query in queries.tolist()])


def distinct(coords):
    return found(coords, coords).unique(return_inverse=True)


def pooled(features, samples, batch_size, mode):
    reduce = "mean" if mode == "avg" else mode
    return sparse_oracle.scatter(features, samples, num_rows=batch_size, reduce=reduce)


def samples():
    coords, x = sparse_oracle.random_coords(9, (3, 4, 4)), torch.randn(9, 2)
    links = {"rows": torch.randint(-1, 4, (9, 2)), "weights": torch.randn(9, 2)}

    def added(a, b):
        terms = (sparse.SparseTensor(y, z, (3, 4, 4)) for y, z in ((a, coords), (b, coords // 2)))
        return sparse.add(*terms).features

    first_rows, inverse = distinct(torch.cat([coords, coords // 2]))
    return {
        "find": Sample(sparse.find, found, {"coords": coords, "queries": coords.flip(0)[:5] // 2}),
        "unique": Sample(sparse.unique, distinct, {"coords": coords // 2}),
        "gather": Sample(
            sparse.gather, sparse_oracle.gather, {"features": x} | links, ("features", "weights")
        ),
        "scatter": Sample(
            sparse.scatter,
            sparse_oracle.scatter,
            {"values": x} | links | {"num_rows": 5, "reduce": "max"},
            ("values", "weights"),
        ),
        "global_pool": Sample(
            sparse.global_pool,
            pooled,
            {"features": x, "samples": coords[:, 0], "batch_size": 3, "mode": "avg"},
            ("features",),
        ),
        "add": Sample(
            added,
            lambda a, b: sparse_oracle.scatter(
                torch.cat([a, b]), inverse, num_rows=len(first_rows)
            ),
            {"a": x, "b": torch.randn(9, 2)},
            ("a", "b"),
        ),
    }
