"""What sparse tensors carry along stays true to their coordinates, bounded, and trainable."""

import gc
import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gatherops import sparse
from gatherops.compat import _minkowski as ME
from gatherops.compat import _torchsparse as ts
from gatherops.compat._spconv import pytorch as spconv
from gatherops.compat._torchsparse import nn as spnn
from gatherops.sparse import nn
from helpers import NEW_TORCH, counted_ops, needs_torch, run_python
from sparse_oracle import random_coords

GRID = (6, 6, 6)
# How each library makes a tensor and a layer, and names the features and the coordinates.
LIBRARIES = {
    "gatherops": (lambda *x: sparse.SparseTensor(*x, GRID), nn.SubMConv3d, "features", "coords"),
    "spconv": (
        lambda *x: spconv.SparseConvTensor(*x, GRID, 2),
        spconv.SubMConv3d,
        "features",
        "indices",
    ),
    "torchsparse": (ts.SparseTensor, spnn.Conv3d, "F", "C"),
    "minkowski": (ME.SparseTensor, lambda *x: ME.MinkowskiConvolution(*x, dimension=3), "F", "C"),
}
WAYS_TO_WRITE = {
    "in place": lambda coords: coords,
    "through data": lambda coords: coords.data,
    "through NumPy": lambda coords: torch.from_numpy(coords.numpy()),
}


def cloud():
    return torch.randn(90, 2), random_coords(90, GRID)


def mirror(coords):
    coords[:, 1] = 5 - coords[:, 1]


@pytest.mark.parametrize("way", WAYS_TO_WRITE)
@pytest.mark.parametrize("library", ["gatherops", "spconv", "torchsparse"])
def test_a_layer_works_on_the_coordinates_as_they_are_now(library, way):
    make, kind, features, coords = LIBRARIES[library]
    layer = kind(2, 2, 3)
    x = layer(make(*cloud()))
    mirror(WAYS_TO_WRITE[way](getattr(x, coords)))
    fresh = make(getattr(x, features), getattr(x, coords).clone())
    assert_close(getattr(layer(x), features), getattr(layer(fresh), features))


def test_an_edit_reaches_no_map():
    x, down, up = (
        sparse.SparseTensor(*cloud(), GRID),
        nn.Conv3d(2, 2, 2, 2),
        nn.InverseConv3d(2, 2, 2),
    )
    kmap = sparse.kernel_map(x.coords, GRID, 2, stride=2)
    fine, coarse = x.coords.clone(), kmap.out_coords.clone()
    kmap.out_coords.zero_()
    edited = down(x)
    edited.coords.zero_()
    y = down(x)
    assert y.coords.equal(coarse)
    assert kmap.out_coords.equal(coarse)
    mirror(x.coords)
    assert up(y).coords.equal(fine)
    with pytest.raises(ValueError, match="coordinates that the layer which it undoes gave"):
        up(edited)


@needs_torch("2.10", "it cannot compile these layers whole")
def test_a_graph_never_uses_a_map_of_other_coordinates():
    class Mirrored(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.SubMConv3d(2, 2, 3)

        def forward(self, features, coords):
            x = self.layer(sparse.SparseTensor(features, coords.clone(), GRID))
            mirror(x.coords)
            return self.layer(x).features

    model, inputs = Mirrored(), cloud()
    assert_close(torch.export.export(model, inputs).module()(*inputs), model(*inputs))
    with pytest.raises(RuntimeError, match="edited in place"):
        torch.compile(model, backend="aot_eager", fullgraph=NEW_TORCH)(*inputs)


@pytest.mark.parametrize("residual", [False, True])
@torch.no_grad()
def test_a_state_that_is_updated_for_ever_holds_bounded_memory(residual):
    update = nn.Sequential(nn.SubMConv3d(2, 2, 3), torch.nn.Tanh(), nn.Conv3d(2, 2, 1))
    state = update(sparse.SparseTensor(*cloud(), GRID))
    for _ in range(200):
        state = state + update(state) if residual else update(state)
    gc.collect()
    assert sum(type(x) is sparse.KernelMap for x in gc.get_objects()) < 80


def test_inverse_layers_go_back_32_steps_and_no_tensor_loses_its_own():
    step, back = nn.Conv3d(2, 2, 1), nn.InverseConv3d(2, 2, 1)
    states = [sparse.SparseTensor(*cloud(), GRID)]
    for _ in range(40):
        states.append(step(states[-1]))
    for x in (states[32], states[40]):
        for _ in range(32):
            x = back(x)
    with pytest.raises(ValueError, match="last 32"):
        back(x)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_reentrant_checkpoint_trains_everything_or_raises(library):
    make, kind, name, _ = LIBRARIES[library]
    stem, block, head = (kind(2, 2, 3) for _ in range(3))
    features, coords = cloud()
    x = stem(make(features, coords))
    rows = getattr(x, name)
    (expected,) = torch.autograd.grad(getattr(block(x), name).sum(), rows, retain_graph=True)

    def train(function, *arguments):
        y = checkpoint(function, *arguments, use_reentrant=True)
        getattr(head(y), name).sum().backward()

    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        train(block, x)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        train(lambda given: block(make(given, coords)), rows)

    # Sparse tensors that stay inside do no harm.
    leaf = rows.detach().requires_grad_()
    inside = checkpoint(lambda f: getattr(block(make(f, coords)), name), leaf, use_reentrant=True)
    inside.sum().backward()
    assert_close(leaf.grad, expected)


def test_a_saved_tensor_opens_with_torch_loads_defaults():
    x = nn.Conv3d(2, 2, 2, 2)(sparse.SparseTensor(*cloud(), GRID))
    y = spconv.SparseConv3d(2, 2, 2, 2, indice_key="a")(spconv.SparseConvTensor(*cloud(), GRID, 2))
    torch.save((x, y), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert_close([z.dense() for z in loaded], [x.dense(), y.dense()])


def test_a_pool_over_a_whole_grid_of_many_taps():
    coords = torch.tensor([[0, 3, 4], [0, 3000, 20], [1, 7, 7]])
    x = sparse.SparseTensor(torch.tensor([[1.0], [2.0], [5.0]]), coords, (4000, 352))
    assert nn.MaxPool2d((4000, 352))(x).features.flatten().tolist() == [2, 5]


def test_unedited_coordinates_share_one_map():
    layers = nn.Sequential(*(nn.SubMConv3d(2, 2, 3) for _ in range(3)))
    with counted_ops() as counts:
        layers(sparse.SparseTensor(*cloud(), GRID))
    assert (counts["gatherops::sparse_kernel_map"], counts["aten::equal"]) == (1, 0)


@needs_torch("2.16", "it has no fake tensors in C++")
def test_a_trace_with_fake_tensors_in_cpp_leaves_no_map_behind():
    run_python(
        CPP_FAKETENSOR="1",
        code="""
        import torch
        from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
        from torch.fx.experimental.symbolic_shapes import ShapeEnv
        from gatherops.sparse import SparseTensor, nn

        x = SparseTensor(torch.ones(1, 2), torch.tensor([[0, 1, 1]]), (4, 4))
        layer = nn.SubMConv2d(2, 2, 3)
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            layer(x)
        assert not is_fake(layer(x).features)
        """,
    )
