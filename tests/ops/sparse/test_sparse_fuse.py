"""`conv`'s residual and activation, `fuse`, and the drop-ins' reuse of maps."""

import copy
import pickle

import pytest
import torch
from benchmarks import sparse_networks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from gatherops import sparse
from gatherops.compat import _mx_driving
from gatherops.compat._spconv import pytorch as spconv
from helpers import assert_accurate, counted_ops
from sparse_oracle import random_coords, with_gradients

GRID = (16, 16, 16)


def by_pairs(kmap, features, weight, bias, residual, relu):
    ins, outs, taps = kmap.pairs()
    products = (features[ins, None] @ weight.flatten(0, -3)[taps])[:, 0]
    total = (residual + bias).index_add(0, outs, products)
    return total.relu() if relu else total


@given(data=st.data(), relu=st.booleans(), inputs=st.integers(1, 40), outputs=st.integers(1, 70))
def test_the_epilogue_matches_the_oracle(backend, data, relu, inputs, outputs):
    torch.manual_seed(0)
    dtype = data.draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    kmap = sparse.kernel_map(random_coords(60, (6, 6)), (6, 6), 3, stride=2, padding=1)
    shapes = [(60, inputs), (3, 3, inputs, outputs), (outputs,), (outputs, kmap.num_out)]
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    tensors[3] = tensors[3].T if data.draw(st.booleans()) else tensors[3].T.contiguous()
    incoming = torch.randn(kmap.num_out, outputs).to(dtype)

    def ours(x, weight, bias, residual):
        options = {"residual": residual, "activation": "relu" if relu else None}
        return sparse.conv(x, weight, kmap, bias, **options)

    def oracle(wide):
        widened = [x.to(wide) for x in tensors]
        return with_gradients(lambda *x: by_pairs(kmap, *x, relu), widened, incoming.to(wide))

    found = with_gradients(ours, tensors, incoming)
    for three in zip(found, oracle(torch.float64), oracle(torch.float32), strict=True):
        assert_accurate(*three)


def test_relu_passes_nan_on_and_autocast_narrows_the_residual(backend):
    kmap = sparse.kernel_map(torch.zeros(1, 2, dtype=torch.int32), (1,), 1)
    residual = torch.tensor([[torch.nan, -3, 3]])
    with torch.autocast("cpu"):
        output = sparse.conv(
            torch.ones(1, 1), torch.ones(1, 1, 3), kmap, residual=residual, activation="relu"
        )
    assert_close(output, torch.tensor([[torch.nan, 0, 4]]).bfloat16(), equal_nan=True)
    with pytest.raises(ValueError, match="activation must be None or 'relu', got 'gelu'"):
        sparse.conv(torch.ones(1, 1), torch.ones(1, 1, 3), kmap, activation="gelu")


def trained(model):
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm1d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            if tensor is not None:
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model.eval()


def cloud(kind=spconv.SparseConvTensor, channels=4):
    return kind(torch.randn(300, channels), random_coords(300, GRID), GRID, 2)


def assert_fuses(model, x, norms_left=0, relus_left=0):
    model = trained(model)
    state = copy.deepcopy(model.state_dict())
    fused = sparse.fuse(model)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    with torch.no_grad():
        expected = model(x).features
        with counted_ops() as counts:
            actual = fused(x).features
    assert_close(actual, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))
    assert (counts["aten::batch_norm"], counts["aten::relu"]) == (norms_left, relus_left)
    assert not any(module.training for module in fused.modules())
    return fused


def test_our_modules_fuse_across_nested_sequentials_and_stay_fused_when_pickled():
    layers = sparse.nn
    shared = layers.SubMConv3d(5, 5, 3)
    model = layers.Sequential(
        layers.Sequential(layers.Conv3d(4, 5, 2, 2, bias=False), nn.BatchNorm1d(5)),
        layers.Sequential(nn.Identity(), nn.BatchNorm1d(5, affine=False), nn.ReLU()),
        *(shared, nn.BatchNorm1d(5), shared, nn.ReLU()),
        *(layers.InverseConv3d(5, 3, 2), nn.SyncBatchNorm(3), nn.ReLU()),
    )
    x = cloud(sparse.SparseTensor)
    fused = assert_fuses(model, x)
    assert len(fused) == len(model)
    assert torch.equal(pickle.loads(pickle.dumps(fused))(x).features, fused(x).features)
    torch.compiler.reset()
    assert_close(torch.compile(fused, backend="aot_eager")(x).features, fused(x).features)


@pytest.mark.parametrize("library", [spconv, _mx_driving])
@pytest.mark.parametrize("kernel", [1, 3])
def test_the_drop_ins_fuse(library, kernel):
    model = library.SparseSequential(
        *(library.SubMConv3d(4, 6, kernel), nn.BatchNorm1d(6), nn.ReLU()),
        *(library.SparseConv3d(6, 6, 3, 2, bias=False), nn.BatchNorm1d(6), nn.ReLU()),
    )
    assert_fuses(model, cloud(library.SparseConvTensor))


def test_sequentials_inside_a_models_own_blocks_fuse():
    assert_fuses(sparse_networks.MinkUNet(spconv), cloud())


def test_what_cannot_be_folded_stays():
    class Doubled(spconv.SubMConv3d):
        def forward(self, x):
            return super().forward(x + x) + x

    def conv():
        return spconv.SubMConv3d(4, 4, 3)

    hooked = conv()
    hooked.register_forward_hook(lambda _, __, y: y + y)
    model = spconv.SparseSequential(
        *(conv(), nn.ReLU(), nn.BatchNorm1d(4)),
        *(conv(), nn.BatchNorm1d(4, track_running_stats=False), nn.ReLU()),
        *(hooked, nn.BatchNorm1d(4), Doubled(4, 4, 3), nn.BatchNorm1d(4)),
        *(conv(), spconv.SparseMaxPool3d(2), nn.BatchNorm1d(4)),
    )
    assert_fuses(model, cloud(), norms_left=5, relus_left=1)


def test_fuse_refuses_a_model_that_trains():
    model = spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3), nn.BatchNorm1d(4)).eval()
    model[1].train()
    with pytest.raises(ValueError, match="must be in eval mode, got 1 in training mode"):
        sparse.fuse(model)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_network_reuses_its_maps_without_comparing_indices(mode):
    model, x = sparse_networks.MinkUNet(spconv).eval(), cloud()
    with mode(), counted_ops() as counts:
        model(x)
    assert (counts["aten::equal"], counts["gatherops::sparse_kernel_map"]) == (0, 10)


def edit_in_place(indices):
    indices[:, 1] //= 2


def edit_through_numpy(indices):
    indices.numpy()[:, 1] //= 2


def replace_memory(indices):
    indices.data = indices // 2


@pytest.mark.parametrize("edit", [edit_in_place, edit_through_numpy, replace_memory])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("strided", [False, True])
def test_changed_indices_are_still_noticed(edit, mode, strided):
    layer = spconv.SubMConv3d(4, 4, 3, indice_key="same")
    with mode():
        x = spconv.SparseConv3d(4, 4, 2, 2)(cloud()) if strided else cloud()
        x = layer(layer(x))
        edit(x.indices)
        fresh = spconv.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, 2)
        assert torch.equal(layer(x).features, layer(fresh).features)


@pytest.mark.parametrize(
    "use",
    [
        lambda stages, x: [(x := stage(x)).features for stage in stages],
        lambda stages, x: stages[:2](x).features,
        lambda stages, x: stages[1:](x).features,
        lambda stages, x: stages[2](stages[0](x)).features,
        lambda stages, x: stages[0][2](x).features,
    ],
    ids=["walked", "head", "tail", "skipped", "one layer"],
)
def test_part_of_a_fold_raises_and_stages_fused_apart_are_right(use):
    def stage():
        layers = torch.nn.BatchNorm1d(4), torch.nn.ReLU(), sparse.nn.SubMConv3d(4, 4, 3)
        return sparse.nn.Sequential(*layers)

    stages = sparse.nn.Sequential(stage(), stage(), stage())
    x = sparse.SparseTensor(torch.randn(80, 4), random_coords(80, (6, 6, 6)), (6, 6, 6))
    stages(x)
    with pytest.raises(RuntimeError, match="fuse each stage"):
        use(sparse.fuse(stages.eval()), x)
    assert_close(use(sparse.nn.Sequential(*map(sparse.fuse, stages)), x), use(stages, x))
