"""Sparse tensors as torch's wrappers and tracers handle them, and what they remember."""

import copy
import dataclasses
import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from gatherops import sparse
from gatherops.compat import _mx_driving
from gatherops.compat._spconv import pytorch as spconv
from gatherops.sparse import SparseTensor, nn
from helpers import Wrapped, counted_ops
from sparse_oracle import random_coords

GRID = (6, 6, 6)


def native():
    return SparseTensor, nn.SubMConv3d(2, 2, 3), nn.Conv3d(2, 2, 2, 2), nn.InverseConv3d(2, 2, 2)


def keyed(library):
    return lambda: (
        library.SparseConvTensor,
        library.SubMConv3d(2, 2, 3),
        library.SparseConv3d(2, 2, 2, 2, indice_key="down"),
        library.SparseInverseConv3d(2, 2, 2, indice_key="down"),
    )


LIBRARIES = {"native": native, "spconv": keyed(spconv), "mx_driving": keyed(_mx_driving)}
every_library = pytest.mark.parametrize("library", LIBRARIES)


def cloud(rows=30):
    return torch.randn(rows, 2), random_coords(rows, GRID), GRID, 2


def coords_of(x):
    return x.coords if isinstance(x, SparseTensor) else x.indices


@every_library
@pytest.mark.parametrize(
    "rebuild",
    [
        lambda x: tree_map(lambda t: t * 1 if t.is_floating_point() else t, x),
        lambda x: dataclasses.replace(x, features=x.features * 1),
    ],
)
def test_new_features_keep_the_maps_and_the_way_back(library, rebuild):
    tensor, subm, down, up = LIBRARIES[library]()
    x = subm(down(tensor(*cloud())))
    assert tree_leaves(x)[0] is x.features
    expected = up(subm(x))
    with counted_ops() as counts:
        actual = up(subm(rebuild(x)))
    assert counts["gatherops::sparse_kernel_map"] == 0
    assert torch.equal(actual.features, expected.features)
    assert actual.batch_size == 2


@every_library
def test_a_copy_of_every_tensor_keeps_the_way_back(library):
    tensor, _, down, up = LIBRARIES[library]()
    x = down(tensor(*cloud()))
    assert torch.equal(up(tree_map(torch.clone, x)).features, up(x).features)


@every_library
def test_new_coordinates_get_new_maps(library):
    tensor, subm, *_ = LIBRARIES[library]()
    x, other = tensor(*cloud()), cloud()[1]
    subm(x)
    expected = subm(tensor(x.features, other, GRID, 2)).features
    moved = tree_map(lambda t: other if t is coords_of(x) else t, x)
    replaced = dataclasses.replace(x, **{"coords" if library == "native" else "indices": other})
    assert_close([subm(moved).features, subm(replaced).features], [expected] * 2)


def test_a_models_own_members_and_subclasses_survive():
    class Labelled(spconv.SparseConvTensor):
        pass

    x = Labelled(*cloud())
    x.stride = 4
    for rebuilt in (tree_map(torch.clone, x), dataclasses.replace(x)):
        assert (type(rebuilt), rebuilt.stride) == (Labelled, 4)


def test_sparse_tensors_enter_and_leave_a_saved_program():
    _, subm, down, up = native()
    model = nn.Sequential(subm, down)
    program = torch.export.export(model, (SparseTensor(*cloud()),))
    program.example_inputs = None
    torch.export.save(program, file := io.BytesIO())
    x = SparseTensor(*cloud())
    actual, expected = torch.export.load(file).module()(x), model(x)
    assert_close(tree_leaves(up(actual)), tree_leaves(up(expected)))


def test_a_program_traced_on_one_kind_of_map_refuses_another():
    features, coords, *_ = cloud()
    subm, plain = (sparse.kernel_map(coords, GRID, 1, submanifold=s) for s in (True, False))
    program = torch.export.export(Wrapped(sparse.max_pool), (features, subm)).module()
    assert torch.equal(program(features, subm), features)
    with pytest.raises(ValueError, match="tree spec"):
        program(features, plain)


def test_dense_exports_without_a_batch_size():
    model = Wrapped(lambda features, coords: SparseTensor(features, coords, GRID).dense())
    program = torch.export.export(model, cloud()[:2]).module()
    inputs = torch.randn(30, 2), random_coords(30, GRID, batch=5)
    assert torch.equal(program(*inputs), model(*inputs))
    assert len(model(*inputs)) == 5


def under_inference_mode(layer, x):
    with torch.inference_mode():
        layer(x)


def compiled_under_inference_mode(layer, x):
    torch.compiler.reset()
    under_inference_mode(torch.compile(layer, backend="aot_eager"), x)


def under_func_grad(layer, x):
    torch.func.grad(lambda s: (s * layer(x).features).sum())(torch.ones(()))


def under_export(layer, x):
    torch.export.export(Wrapped(lambda s: s * layer(x).features.sum()), (torch.ones(()),))


@pytest.mark.parametrize("library", ["native", "spconv"])
@pytest.mark.parametrize(
    "earlier", [under_inference_mode, compiled_under_inference_mode, under_func_grad, under_export]
)
def test_an_earlier_pass_leaves_a_tensor_fit_for_training(library, earlier):
    tensor, subm, *_ = LIBRARIES[library]()
    arguments, twin = cloud(), copy.deepcopy(subm)
    x = tensor(*arguments)
    earlier(subm, x)
    with torch.no_grad():
        assert torch.equal(subm(x).features, twin(tensor(*arguments)).features)
    subm(x).features.sum().backward()
    twin(tensor(*arguments)).features.sum().backward()
    assert torch.equal(subm.weight.grad, twin.weight.grad)


@every_library
def test_a_sum_can_be_undone_in_either_order(library):
    tensor, _, down, up = LIBRARIES[library]()
    a = down(tensor(*cloud()))
    b = tensor(a.features * 2, coords_of(a).clone(), a.spatial_shape, 2)
    assert_close(tree_leaves(up(a + b))[:2], tree_leaves(up(b + a))[:2])
    if library == "spconv":
        assert_close(up(spconv.AddTable()([b, a])).features, up(a + b).features)


def test_a_sum_remembers_both_terms():
    x = SparseTensor.from_dense(torch.rand(1, 2, 4, 4, 4) + 1)
    a, b = nn.Conv3d(2, 2, 2, 2)(x), nn.Conv3d(2, 2, 3, 2, 1)(x)
    for up in (nn.InverseConv3d(2, 2, 2), nn.InverseConv3d(2, 2, 3)):
        assert torch.equal(up(a + b).features, up(b + a).features)
    unsized, sized = (SparseTensor(x.features, x.coords, (4, 4, 4), n) for n in (None, 3))
    assert (unsized + sized).batch_size == (sized + unsized).batch_size == 3


def test_a_sum_with_two_ways_back_is_refused_unless_they_agree():
    _, _, down, up = native()
    first, same, other = (
        down(SparseTensor(torch.ones(1, 2), torch.tensor([[0, 0, 0, z]]), GRID)) for z in (0, 0, 1)
    )
    assert up(first + same).coords.tolist() == [[0, 0, 0, 0]]
    for total in (first + other, other + first):
        with pytest.raises(ValueError, match="sum of tensors from different ones"):
            up(total)


@pytest.mark.parametrize(
    "call",
    [
        lambda k: sparse.kernel_map(torch.zeros(1, 4).int(), (9999,) * 3, k),
        lambda k: sparse.KernelMap.from_pairs(
            *torch.zeros(3, 1).int(), num_in=1, num_out=1, kernel_size=(k, k, k)
        ),
        lambda k: nn.Conv3d(1, 1, k),
        lambda k: nn.MaxPool3d(k),
        lambda k: spconv.SparseConv3d(1, 1, k),
        lambda k: _mx_driving.SubMConv3d(1, 1, k),
    ],
)
def test_too_many_taps_are_refused_before_anything_is_allocated(call):
    call(41)
    for size in (257, 4001):
        with pytest.raises(ValueError, match=r"at most 2\^24 taps"):
            call(size)
