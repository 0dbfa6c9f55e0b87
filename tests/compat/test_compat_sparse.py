"""The spconv and mx_driving drop-ins."""

import importlib.util
import pickle
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from gatherops.compat import _mx_driving as mx
from gatherops.compat._mx_driving.extension import npu_sparse_conv3d_grad
from gatherops.compat._spconv import pytorch as spconv
from helpers import counted_ops, run_python
from sparse_oracle import Geometry, dense_conv, pair_conv, random_coords, with_gradients

SHAPE = (8, 8, 8)


def make_tensor(rows=150):
    return spconv.SparseConvTensor(torch.randn(rows, 4), random_coords(rows, SHAPE), SHAPE, 2)


def rebuilt(x):
    return spconv.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


@pytest.mark.skipif(not importlib.util.find_spec("spconv"), reason="spconv has no wheel here")
def test_a_program_gives_the_real_spconvs_results_from_its_checkpoints(tmp_path):
    program = Path(__file__).with_name("spconv_program.py")
    run_python(program, "real", tmp_path / "real.pt")
    run_python(program, "ours", tmp_path / "ours.pt", tmp_path / "real.pt")
    real, ours = (torch.load(tmp_path / name) for name in ("real.pt", "ours.pt"))
    assert_close(ours["states"], real["states"], rtol=0, atol=0)
    assert_close(ours["voxels"], real["voxels"], rtol=0, atol=0)
    for model, results in real["results"].items():
        for name, expected in results.items():
            scale = expected.abs().max().item()
            assert scale > 0
            actual = ours["results"][model][name]
            assert_close(actual, expected, rtol=0, atol=2e-5 * scale, msg=f"{model}: {name}")


def test_install_serves_what_the_frameworks_import():
    run_python(
        code="""
        import multiprocessing, numpy, torch, gatherops
        gatherops.compat.install("spconv")
        gatherops.compat.install("mx_driving")

        import spconv
        assert float(spconv.__version__[2:]) >= 2.2
        spconv.constants.SPCONV_USE_DIRECT_TABLE = False
        import spconv.pytorch as spconv
        from spconv.pytorch import SparseConv4d, SparseInverseConv2d, SubMConv1d, ToDense
        layer = spconv.SubMConv3d(4, 8, 3, algo=spconv.ConvAlgo.MaskImplicitGemm)
        assert isinstance(layer, spconv.conv.SparseConvolution)
        assert spconv.modules.is_spconv_module(layer)

        loaded = []
        spconv.SparseModule._load_from_state_dict = lambda self, *_: loaded.append(self)
        layer.load_state_dict(layer.state_dict())
        assert loaded == [layer]

        import cumm.tensorview as tv
        from spconv.utils import Point2VoxelCPU3d
        generator = Point2VoxelCPU3d([0.1] * 3, [0, 0, 0, 1, 1, 1], 4, 2000, 5)
        points = numpy.random.rand(100_000, 4).astype("float32")
        def count(_):
            return generator.point_to_voxel(tv.from_numpy(points))[1].numpy().shape
        assert count(0) == (1000, 3)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map_async(count, [0]).get(60) == [(1000, 3)]

        import mx_driving
        assert mx_driving._C.npu_sparse_conv3d_grad and mx_driving.SparseInverseConv3d
        """
    )


def test_a_single_tap_reads_its_weights_memory_as_spconv_does():
    layer, x = spconv.SubMConv3d(4, 6, 1, bias=False), make_tensor()
    assert layer.weight.shape == (6, 1, 1, 1, 4)
    assert_close(layer(x).features, x.features @ layer.weight.view(4, 6))


@pytest.mark.parametrize("key", ["shared", None])
def test_a_map_is_reused_only_while_it_is_right(key):
    small, large = (spconv.SubMConv3d(4, 4, size, indice_key=key) for size in (3, 5))
    with counted_ops() as counts:
        x = small(small(make_tensor()))
    assert counts["gatherops::sparse_kernel_map"] == 1
    assert torch.equal(large(x).features, large(rebuilt(x)).features)
    x.indices[:, 1:] //= 2
    assert torch.equal(small(x).features, small(rebuilt(x)).features)
    x = x.replace_feature(torch.cat([x.features, x.features]))
    x.indices = torch.cat([x.indices, x.indices + torch.tensor([0, 4, 0, 0], dtype=torch.int32)])
    assert torch.equal(small(x).features, small(rebuilt(x)).features)


def test_an_inverse_layer_restores_the_rows_or_says_why_not():
    x = make_tensor()
    down = spconv.SparseConv3d(4, 4, 2, 2, indice_key="down")(x)
    up = spconv.SparseInverseConv3d(4, 4, 2, "down")
    assert torch.equal(up(down).indices, x.indices)
    with pytest.raises(ValueError, match="must name an earlier layer"):
        up(x)
    with pytest.raises(ValueError, match="kernel_size must be that of the layer 'down'"):
        spconv.SparseInverseConv3d(4, 4, 3, "down")(down)
    down.indices[:, 1:] //= 2
    with pytest.raises(ValueError, match="must have the indices that the layer 'down' gave"):
        up(down)


@pytest.mark.parametrize("rows", [0, 50])
def test_what_fails_in_spconv_works(rows):
    model = spconv.SparseSequential(
        OrderedDict(conv=spconv.SubMConv3d(4, 3, 3), norm=torch.nn.BatchNorm1d(3)),
        pool=spconv.SparseMaxPool3d(2),
        dense=spconv.ToDense(),
    )
    model = pickle.loads(pickle.dumps(model)).bfloat16().eval()
    x = make_tensor(rows)
    dense = model(x.replace_feature(x.features.bfloat16()))
    assert (dense.shape, dense.dtype) == ((2, 3, 4, 4, 4), torch.bfloat16)
    assert (dense < 0).any() == (rows > 0)


def test_tensors_and_tables():
    x = make_tensor()
    cells = x.dense(channels_first=False)
    assert torch.equal(spconv.SparseConvTensor.from_dense(cells).dense(), cells.movedim(-1, 1))
    shape = [torch.tensor(size) for size in SHAPE]
    assert spconv.SparseConvTensor(x.features, x.indices, shape, 2).spatial_shape == [8, 8, 8]
    branches = spconv.ConcatTable().add(spconv.SparseReLU()).add(spconv.Identity())
    assert torch.equal(spconv.AddTable()(branches(x)).features, x.features.relu() + x.features)
    assert spconv.JoinTable()(branches(x)).features.shape == (150, 8)
    with pytest.raises(ValueError, match="same indices"):
        spconv.AddTable()([x, make_tensor()])
    with pytest.raises(ValueError, match="groups must be positive and divide"):
        spconv.SubMConv3d(4, 4, 3, groups=3)


def test_mx_driving_layers_equal_dense_convolutions():
    x = make_tensor()
    down = mx.SparseConv3d(4, 5, 3, 2, 1, indice_key="down")
    for layer, options in (
        (mx.SubMConv3d(4, 5, 3, padding=1), {"submanifold": True}),
        (down, {"stride": (2,) * 3, "padding": (1,) * 3}),
    ):
        assert layer.weight.shape == (3, 3, 3, 4, 5)
        y = mx.SparseSequential(layer, torch.nn.ReLU())(x)
        dense = dense_conv(
            Geometry(x.indices, SHAPE, (3,) * 3, options), x.features, *layer.parameters()
        )
        assert_close(y.features, dense[tuple(y.indices.long().T)].relu())

    up = mx.SparseInverseConv3d(5, 2, 3, indice_key="down")
    options |= {"transposed": True, "output_padding": (1,) * 3}
    dense = dense_conv(
        Geometry(y.indices, (4,) * 3, (3,) * 3, options), y.features, *up.parameters()
    )
    assert_close(up(y).features, dense[tuple(x.indices.long().T)])


def test_mx_drivings_gradient_is_right_past_the_rows_where_float_division_fails():
    rows = 700_000
    ins, taps = torch.randint(rows - 50, rows, (40,)), torch.randint(27, (40,))
    counts = torch.tensor([7, 0, 30, 3])
    entries = torch.cat([torch.full((5,), -1), ins * 27 + taps]).int()
    offsets = (5 + torch.nn.functional.pad(counts.cumsum(0), (1, 0))).int()
    x, weight, grad = torch.randn(rows, 2), torch.randn(3, 3, 3, 2, 3), torch.randn(4, 3)
    pairs = (ins, torch.repeat_interleave(counts), taps)
    _, *expected = with_gradients(lambda *t: pair_conv(*t, pairs, 4), [x, weight], grad)
    assert_close(npu_sparse_conv3d_grad(entries, offsets, x, weight, grad), expected)
    with pytest.raises(ValueError, match="indices_offset must ascend"):
        npu_sparse_conv3d_grad(entries, offsets.flip(0), x, weight, grad)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = spconv.SparseSequential(
            spconv.SubMConv3d(4, 4, 3, groups=4, indice_key="fine"),
            torch.nn.BatchNorm1d(4),
            spconv.SparseConv3d(4, 8, 3, 2, 1, groups=2, indice_key="down"),
            spconv.SubMConv3d(8, 8, 3, indice_key="coarse"),
            spconv.SubMConv3d(8, 8, 3, indice_key="coarse"),
            spconv.SparseInverseConv3d(8, 4, 3, "down"),
            spconv.SubMConv3d(4, 4, 3, indice_key="fine"),
        )
        self.wider = spconv.SparseConv3d(4, 4, 3, 1, 1)

    def forward(self, features, indices):
        x = spconv.SparseConvTensor(features, indices, SHAPE, 2)
        y = spconv.AddTable()([x, self.body(x)])
        y = spconv.AddTableMisaligned()([y, self.wider(y)])
        return spconv.SparseGlobalAvgPool()(y), spconv.SparseGlobalMaxPool()(y), y.dense()


def test_a_model_exports_for_any_number_of_rows_and_still_shares_its_maps():
    model, x, other = Classifier().eval(), make_tensor(), make_tensor(70)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(model, (x.features, x.indices), dynamic_shapes=(rows, rows))
    targets = [node.target for node in program.graph.nodes]
    assert targets.count(torch.ops.gatherops.sparse_kernel_map.default) == 5  # One is dense's.
    mean, largest, dense = model(other.features, other.indices)
    assert_close(program.module()(other.features, other.indices), (mean, largest, dense))
    cells = dense.flatten(2)
    assert_close(mean, cells.sum(2) / cells.ne(0).sum(2))
    assert_close(largest, cells.masked_fill(cells == 0, -torch.inf).amax(2))


@pytest.mark.parametrize("size", [1, 3])
def test_groups_are_those_of_a_dense_convolution(size):
    layer, x = spconv.SubMConv3d(4, 6, size, groups=2), make_tensor()
    weight = layer.weight.movedim(-1, 1)
    dense = torch.nn.functional.conv3d(x.dense(), weight, layer.bias, padding=size // 2, groups=2)
    assert_close(layer(x).features, dense.movedim(1, -1)[tuple(x.indices.T)])


def test_dense_takes_labels_and_a_selection_drops_the_maps():
    x = spconv.SubMConv3d(4, 4, 3, indice_key="a")(make_tensor())
    labels = x.replace_feature(torch.arange(150)[:, None] + 2**40).select_by_index(torch.arange(9))
    assert torch.equal(labels.dense(False)[tuple(labels.indices.T)], labels.features)
    assert (list(labels.indice_dict), list(x.indice_dict)) == ([], ["a"])


@pytest.mark.parametrize(("mode", "fan"), [("mmcv", 3 * 3 * 8 * 32), ("spconv", 27 * 8)])
def test_mx_driving_draws_as_the_sdk_and_casts_its_weight(mode, fan):
    layer = mx.SubMConv3d(8, 32, 3, mode=mode)
    assert 0.99 < layer.weight.abs().max() * fan**0.5 <= 1
    x = make_tensor().replace_feature(torch.randn(150, 8).half())
    assert_close(
        layer(x).features,
        layer(x.replace_feature(x.features.float())).features.half(),
        atol=5e-3,
        rtol=0,
    )


def test_a_sum_checks_the_indices():
    x = make_tensor()
    assert_close((x + rebuilt(x)).features, 2 * x.features)
    with pytest.raises(ValueError, match="same indices"):
        x + make_tensor()


@pytest.mark.parametrize("mode", ["mmcv", "spconv"])
def test_mx_driving_draws_the_bias_by_the_taps_and_inputs(mode):
    largest = mx.SubMConv3d(4, 256, 3, mode=mode).bias.abs().max()
    assert 0.9 < largest * (27 * 4) ** 0.5 <= 1


@pytest.mark.parametrize("kind", [mx.SubMConv3d, mx.SparseConv3d])
def test_mx_driving_applies_a_dilation_to_the_grid_alone(kind):
    x, plain, dilated = make_tensor(), kind(4, 3, 3, 2, 1), kind(4, 3, 3, 2, 1, dilation=2)
    dilated.load_state_dict(plain.state_dict())
    side = 8 if plain.subm else 3
    assert_close(dilated(x).dense(), plain(x).dense()[..., :side, :side, :side])


def test_a_layer_adds_a_second_input_on_its_own_rows():
    x = spconv.SparseConvTensor(torch.randn(30, 2), random_coords(30, (5, 5, 5)), (5, 5, 5), 2)
    layer = spconv.SubMConv3d(2, 2, 3)
    assert layer(spconv.RemoveGrid()(x), x).features.equal(layer(x).features + x.features)
    with pytest.raises(ValueError, match="add_input must have the output's indices"):
        spconv.SparseConv3d(2, 2, 2, 2)(x, add_input=x)
    assert spconv.is_spconv_module(spconv.SparseReLU())
