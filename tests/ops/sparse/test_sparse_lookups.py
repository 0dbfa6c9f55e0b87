"""Unbounded grids, given outputs, groups, and the calls that are built on them."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import sparse_oracle
from gatherops import sparse
from helpers import LAYOUTS, assert_accurate, assert_same_bits, laid_out, run_python
from sparse_oracle import pair_conv, random_coords, with_gradients

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def signed_coords(rows, axes, dtype=torch.int32):
    return random_coords(rows, (6,) * axes, repeats=True, dtype=dtype) - 3


def lowest_rows(coords):
    return {tuple(site): row for row, site in reversed(list(enumerate(coords.tolist())))}


def joined(coords, out_coords, offsets, stride, transposed):
    """The pairs, by trying every input against every output."""
    pairs = set()
    for (source, row), (out_row, target) in itertools.product(
        lowest_rows(coords).items(), enumerate(out_coords.tolist())
    ):
        fine, coarse = (target, source) if transposed else (source, target)
        step = tuple(f - c * stride for f, c in zip(fine[1:], coarse[1:], strict=True))
        pairs |= {
            (row, out_row, tap)
            for tap, x in enumerate(offsets)
            if x == step and fine[0] == coarse[0]
        }
    return pairs


def pairs_of(kmap):
    return set(zip(*(x.tolist() for x in kmap.pairs()), strict=True))


@pytest.mark.usefixtures("backend")
@given(
    st.integers(0, 99),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from(["reached", "given", "listed"]),
    st.sampled_from([0, 1, 25]),
)
def test_maps_on_an_unbounded_grid(seed, axes, size, stride, transposed, kind, rows):
    torch.manual_seed(seed)
    coords, padding = signed_coords(rows, axes), seed % 3
    options = {"stride": stride, "transposed": transposed}
    offsets = list(itertools.product(range(-padding, size - padding), repeat=axes))
    if kind != "reached":
        options["out_coords"] = signed_coords(20, axes) if seed % 4 else coords
    if kind == "listed":
        options["offsets"] = torch.randint(-2, 3, (5, axes))
        offsets = list(map(tuple, options["offsets"].tolist()))
    else:
        options |= {"kernel_size": size, "padding": padding}
    kmap = sparse.kernel_map(coords, None, **options)
    assert kmap.out_shape is None
    assert pairs_of(kmap) == joined(coords, kmap.out_coords, offsets, stride, transposed)
    if kind == "reached":
        # The same as on a grid that is wide enough, once shifted onto it.
        shift = torch.tensor([3, *[60] * axes]).int()
        bounded = sparse.kernel_map(coords + shift, (200,) * axes, **options)
        assert pairs_of(kmap) == pairs_of(bounded)
    else:
        assert torch.equal(kmap.out_coords, options["out_coords"])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("rows", [0, 1, 300])
@pytest.mark.parametrize("base", [0, -(2**59)])
def test_find_and_unique(rows, base):
    coords, queries = (signed_coords(n, 2, torch.int64) + base for n in (rows, 40))
    coords[::7], queries[::7] = -coords[::7] * 9, -queries[::7] * 9
    lowest = lowest_rows(coords)
    assert sparse.find(coords, queries).tolist() == [
        lowest.get(tuple(x), -1) for x in queries.tolist()
    ]
    first_rows, inverse = sparse.unique(coords)
    assert first_rows.tolist() == sorted(lowest.values())
    assert torch.equal(coords[first_rows][inverse], coords)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"), [(2, 3, 5), (3, 1, 2), (5, 1, 1), (80, 1, 1)]
)
def test_groups_are_a_block_diagonal_weight(dtype, groups, inputs, outputs):
    kmap = sparse.kernel_map(signed_coords(90, 2), None, (3, 2), stride=(1, 2))
    shapes = (
        (90, groups * inputs),
        (3, 2, inputs, groups * outputs),
        (kmap.num_out, groups * outputs),
    )
    x, weight, grad = (torch.randn(shape).to(dtype) for shape in shapes)

    def dense(features, taps):
        blocks = [torch.block_diag(*tap.chunk(groups, 1)) for tap in taps.flatten(0, 1)]
        return pair_conv(features, torch.stack(blocks), kmap.pairs(), kmap.num_out)

    def ours(layout):
        inputs = laid_out(x, layout), laid_out(weight, layout)
        return with_gradients(lambda *both: sparse.conv(*both, kmap, groups=groups), inputs, grad)

    expected = (
        with_gradients(dense, (x.to(t), weight.to(t)), grad.to(t))
        for t in (torch.float64, torch.float32)
    )
    first, *others = map(ours, LAYOUTS)
    for each in zip(first, *expected, strict=True):
        assert_accurate(*each)
    for other in others:
        assert_close(other, first)


def test_sum_pool_is_not_narrowed_by_autocast():
    kmap, x = sparse.kernel_map(signed_coords(50, 2), None, 3, stride=2), torch.randn(50, 7)
    in_rows, out_rows, _ = kmap.pairs()
    with torch.autocast("cpu"):
        pooled = sparse.sum_pool(x, kmap)
    assert_close(pooled, torch.zeros(kmap.num_out, 7).index_add(0, out_rows, x[in_rows]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("mode", "reduce"), [("avg", torch.mean), ("sum", torch.sum), ("max", torch.amax)]
)
def test_global_pools(dtype, mode, reduce):
    samples = torch.tensor([0] * 700 + [2] * 3 + [3] * 64)[torch.randperm(767)]
    x = (torch.randn(767, 5) - 3).to(dtype)
    pooled = sparse.global_pool(x, samples, 5, mode)
    exact, plain = (
        torch.stack([reduce(x[samples == b].to(t), 0) for b in (0, 2, 3)])
        for t in (torch.float64, torch.float32)
    )
    assert_accurate(pooled[[0, 2, 3]], exact, plain)
    assert not pooled[[1, 4]].any()
    alone = sparse.global_pool(x[samples == 0], samples[samples == 0], 1, mode)
    assert_same_bits([alone], [pooled[:1]])
    rows = torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda y: sparse.global_pool(y, samples[:9], 4, mode), rows)


@pytest.mark.parametrize("shape", [(11, 3), (11,), (0, 3), (11, 0)])
@pytest.mark.parametrize("weighted", [True, False])
def test_gather_and_scatter_are_one_matrix_and_its_transpose(shape, weighted):
    rows, weights = torch.randint(-1, 6, shape), torch.randn(shape, dtype=torch.float64)
    options = (weights.requires_grad_(),) if weighted else ()
    terms = (rows[..., None] == torch.arange(6)) * (
        weights.detach()[..., None] if weighted else 1.0
    )
    matrix = (terms.sum(1) if len(shape) == 2 else terms).double()
    x, y = (torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (6, shape[0]))
    assert_close(sparse.gather(x, rows, *options), matrix @ x)
    assert_close(sparse.scatter(y, rows, *options, num_rows=6), matrix.T @ y)
    assert torch.autograd.gradcheck(lambda a, *w: sparse.gather(a, rows, *w), (x, *options))
    assert torch.autograd.gradcheck(
        lambda a, *w: sparse.scatter(a, rows, *w, num_rows=6), (y, *options)
    )


@pytest.mark.usefixtures("backend")
@settings(max_examples=25)
@given(
    st.integers(0, 99),
    st.sampled_from([(40,), (40, 3), (700,), (2, 300)]),
    st.sampled_from([1, 5, 32]),
    st.sampled_from(DTYPES),
    st.sampled_from(["gather", "sum", "mean", "max", "min"]),
    st.booleans(),
)
def test_rows_and_their_gradients(seed, shape, channels, dtype, how, weighted):
    torch.manual_seed(seed)
    rows, options = torch.randint(-1, 4, shape), {"num_rows": 5, "reduce": how}
    sizes = (5, shape[0]) if how == "gather" else (shape[0], 5)
    x, grad = (torch.randn(n, channels).to(dtype) for n in sizes)
    inputs = [x, torch.randn(shape).to(dtype)][: 1 + weighted]

    def results(library, inputs, grad):
        call = library.gather if how == "gather" else partial(library.scatter, **options)
        return with_gradients(lambda y, *weights: call(y, rows, *weights), inputs, grad)

    exact, plain = (
        results(sparse_oracle, [y.to(t) for y in inputs], grad.to(t))
        for t in (torch.float64, torch.float32)
    )
    first, *others = (results(sparse, [laid_out(y, z) for y in inputs], grad) for z in LAYOUTS)
    for each in zip(first, exact, plain, strict=True):
        assert_accurate(*each)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("reduce", ["max", "min"])
def test_nan_wins_and_the_first_of_a_tie_gets_the_gradient(reduce):
    values = torch.tensor([[1, 1, 1], [1, torch.nan, 1], [1, 1, torch.nan]], requires_grad=True)
    result = sparse.scatter(values, torch.tensor([1, 1, 1]), num_rows=2, reduce=reduce)
    assert result.nan_to_num(9).tolist() == [[0, 0, 0], [1, 9, 9]]
    assert torch.autograd.grad(result.sum(), values)[0].equal(torch.eye(3))


@pytest.mark.parametrize("mode", ["avg", "sum"])
def test_linear_pools_differentiate_twice(mode):
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    samples = torch.tensor([0, 2, 0, 2, 2])

    def spread(y):
        return sparse.gather(sparse.global_pool(y, samples, 3, mode).square(), samples)

    assert torch.autograd.gradgradcheck(spread, x)


def test_the_lookups_run_in_a_forked_child():
    program = """
        import multiprocessing, torch
        from gatherops import sparse

        torch.set_num_threads(2)
        coords, x = torch.randint(30, (60_000, 4)), torch.randn(60_000, 8)
        tensor = sparse.SparseTensor(x, coords, (30, 30, 30), 30)

        def work():
            first_rows, inverse = sparse.unique(coords)
            results = [
                sparse.scatter(x, inverse, num_rows=len(first_rows), reduce="max"),
                sparse.gather(x, sparse.find(coords, coords)),
                sparse.global_pool(x, coords[:, 0], 30),
                sparse.add(tensor, tensor, tensor).features,
            ]
            return [y.numpy().tobytes() for y in results]

        expected = work()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(work).get(timeout=60) == expected
    """
    run_python(code=program)


def test_an_entry_of_minus_one_reads_nothing():
    nan = torch.full((1, 2), torch.nan)
    assert sparse.gather(nan, torch.tensor([-1]), nan[0, :1]).tolist() == [[0, 0]]
    assert sparse.scatter(nan, torch.tensor([-1]), num_rows=1).tolist() == [[0, 0]]


def test_add_is_the_sum_of_the_dense_tensors():
    terms = [
        sparse.SparseTensor(torch.randn(n, 3), random_coords(n, (4, 5)), (4, 5), 2)
        for n in (9, 0, 30)
    ]
    total = sparse.add(*terms)
    assert_close(total.dense(), sum(x.dense() for x in terms))
    assert torch.equal(total.coords[:9], terms[0].coords)
    assert len(total.coords.unique(dim=0)) == len(total.coords)


def test_the_calls_compile_whole_and_export():
    class Calls(torch.nn.Module):
        def forward(self, x, weight, coords, queries):
            first_rows, inverse = sparse.unique(coords)
            merged = sparse.scatter(x, inverse, num_rows=first_rows.shape[0])
            kmap = sparse.kernel_map(coords[first_rows], None, 2, out_coords=queries)
            y = sparse.conv(merged, weight, kmap, groups=4) + sparse.sum_pool(merged, kmap)
            y = y + sparse.gather(x, sparse.find(coords, queries))
            return sparse.global_pool(y, queries[:, 0] + 3, 2)

    def draw():
        return (
            torch.randn(40, 4),
            torch.randn(2, 2, 1, 4),
            signed_coords(40, 2),
            signed_coords(25, 2),
        )

    exported, inputs = torch.export.export(Calls(), draw()).module(), draw()
    assert_close(exported(*inputs), Calls()(*inputs))
    assert_close(
        torch.compile(Calls(), fullgraph=True, backend="aot_eager")(*inputs), Calls()(*inputs)
    )


SITES = torch.tensor([[0, 1, 1], [0, 2, 1]], dtype=torch.int32)
ROWS = torch.ones(2, 4)


def conv(weight, groups):
    return sparse.conv(ROWS, weight, sparse.kernel_map(SITES, None, 1), groups=groups)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse.kernel_map(SITES, (), 1), ValueError, "1 to 7 axes"),
        (lambda: sparse.kernel_map(SITES, None), TypeError, "kernel_size must be given"),
        (
            lambda: sparse.kernel_map(SITES, None, offsets=SITES[:, 1:]),
            ValueError,
            "come with out_coords",
        ),
        (
            lambda: sparse.kernel_map(SITES, None, offsets=SITES, out_coords=SITES),
            ValueError,
            "offsets must have shape",
        ),
        (
            lambda: sparse.kernel_map(SITES, None, offsets=SITES[:, 1:] << 29, out_coords=SITES),
            ValueError,
            r"at most 2\^29",
        ),
        (
            lambda: sparse.kernel_map(
                SITES, None, offsets=SITES[:, 1:], out_coords=SITES, padding=1
            ),
            ValueError,
            "left out",
        ),
        (
            lambda: sparse.kernel_map(SITES, None, 1, out_coords=SITES.long()),
            TypeError,
            "out_coords must have the dtype",
        ),
        (
            lambda: sparse.kernel_map(SITES, (4, 4), 3, out_coords=SITES),
            ValueError,
            "out_coords must lie inside",
        ),
        (
            lambda: sparse.kernel_map(SITES, None, 3, submanifold=True, out_coords=SITES),
            ValueError,
            "submanifold must be false",
        ),
        (
            lambda: sparse.kernel_map((SITES.long() - 2**31).int(), None, 3),
            TypeError,
            "int64 to hold outputs down to",
        ),
        (lambda: sparse.kernel_map(SITES.long() << 60, None, 1), ValueError, "in magnitude"),
        (lambda: sparse.scatter(ROWS, SITES, num_rows=3, reduce="amax"), ValueError, "reduce must"),
        (lambda: sparse.scatter(ROWS, SITES, num_rows=2**31), ValueError, r"below 2\^31"),
        (lambda: sparse.global_pool(ROWS, torch.tensor([0, -1]), 2), ValueError, "got -1"),
        (lambda: sparse.find(SITES, SITES[:, :2]), ValueError, "queries must have shape"),
        (lambda: sparse.unique(SITES.float()), TypeError, "int32 or int64"),
        (lambda: conv(torch.ones(1, 1, 2, 4), 1), ValueError, "weight must have shape"),
        (lambda: conv(torch.ones(1, 1, 4, 4), 2), ValueError, "weight must have shape"),
        (lambda: conv(torch.ones(1, 1, 2, 3), 2), ValueError, "groups must be positive and divide"),
        (lambda: conv(torch.ones(1, 1, 4, 4), 0), ValueError, "groups must be positive"),
        (
            lambda: sparse.gather(ROWS, torch.tensor([2])),
            ValueError,
            "-1 or one of the 2 rows, got 2",
        ),
        (
            lambda: sparse.gather(ROWS, torch.tensor([0]), torch.ones(2)),
            ValueError,
            "the shape of rows",
        ),
        (lambda: sparse.scatter(ROWS, torch.tensor([0, -2]), num_rows=3), ValueError, "got -2"),
        (
            lambda: sparse.scatter(ROWS, torch.tensor([0]), num_rows=3),
            ValueError,
            "an entry for each",
        ),
        (lambda: sparse.global_pool(ROWS, torch.tensor([0, 2]), 2), ValueError, "below batch_size"),
        (
            lambda: sparse.global_pool(ROWS, torch.tensor([0, 0]), 1, "mean"),
            ValueError,
            "mode must be",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
