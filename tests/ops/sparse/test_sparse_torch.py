"""The sparse operators and modules as citizens of PyTorch."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from gatherops import sparse
from gatherops._ops.sparse.kernel_map import map_tensors
from gatherops.sparse import SparseTensor, nn
from helpers import assert_same_bits, counted_ops
from sparse_oracle import random_coords

SHAPE = (8, 9, 10)
OPS = torch.ops.gatherops


def make_tensor(rows=200, channels=4, repeats=False):
    return SparseTensor(torch.randn(rows, channels), random_coords(rows, SHAPE, 2, repeats), SHAPE)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.SubMConv3d(4, 8, 3), torch.nn.BatchNorm1d(8), torch.nn.ReLU())
        self.inner = nn.Sequential(
            nn.Conv3d(8, 16, 3, 2, 1, bias=False),
            torch.nn.BatchNorm1d(16),
            nn.SubMConv3d(16, 16, 3),
            nn.MaxPool3d(2),
            nn.InverseConv3d(16, 16, 2),
            nn.InverseConv3d(16, 8, 3),
        )
        self.head = nn.SubMConv3d(8, 3, 3)

    def forward(self, features, coords):
        x = self.stem(SparseTensor(features, coords, SHAPE))
        return self.head(x + self.inner(x)).features


@pytest.mark.parametrize("options", [{"submanifold": True}, {"stride": 2}])
def test_gradcheck_with_repeated_coordinates(options):
    kmap = sparse.kernel_map(random_coords(14, (4, 3), 1, repeats=True), (4, 3), 3, **options)
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((14, 2), (3, 3, 2, 3), (3,))
    )
    assert torch.autograd.gradcheck(lambda *t: sparse.conv(*t[:2], kmap, t[2]), (x, weight, bias))
    assert torch.autograd.gradcheck(lambda t: sparse.max_pool(t, kmap), x)
    assert torch.autograd.gradcheck(lambda t: sparse.avg_pool(t, kmap), x)


@pytest.mark.parametrize("training", [True, False])
def test_opcheck(training):
    coords = random_coords(30, (5, 6))
    window = ([5, 6], [3, 3], [1, 1], [0, 0], [1, 1], [0, 0])
    torch.library.opcheck(OPS.sparse_kernel_map.default, (coords, *window, training, False))
    rows = torch.tensor([0, 2, 1])
    torch.library.opcheck(OPS.sparse_map_from_pairs.default, (rows, rows, rows, 3, 4, [3]))

    kmap = sparse.kernel_map(coords, (5, 6), 3, submanifold=training)
    tensors = map_tensors("", kmap)
    x, weight, bias = (
        torch.randn(shape, requires_grad=training) for shape in ((30, 4), (3, 3, 4, 5), (5,))
    )
    torch.library.opcheck(OPS.sparse_conv.default, (x, weight, bias, *tensors))
    torch.library.opcheck(OPS.sparse_pool.default, (x, training, *tensors))
    backward = (torch.randn(kmap.num_out, 5), [True, False, True], x.detach(), weight.detach())
    torch.library.opcheck(OPS.sparse_conv_backward.default, (*backward, *tensors))
    backward = (torch.randn(kmap.num_out, 4), x.detach() if training else None)
    torch.library.opcheck(OPS.sparse_pool_backward.default, (*backward, *tensors))


def test_only_the_gradients_asked_for_are_computed():
    kmap = sparse.kernel_map(random_coords(30, (5, 6)), (5, 6), 3, submanifold=True)
    inputs = (torch.randn(30, 5), [False, True, False], torch.randn(30, 4), torch.randn(3, 3, 4, 5))
    gradients = OPS.sparse_conv_backward(*inputs, *map_tensors("", kmap))
    assert [gradient.numel() for gradient in gradients] == [0, 180, 0]


@pytest.mark.parametrize(("groups", "activation"), [(1, None), (2, "relu"), (4, None)])
def test_conv_has_a_double_backward(groups, activation):
    kmap = sparse.kernel_map(random_coords(7, (4, 3), 1, repeats=True), (4, 3), 2, stride=(1, 2))
    shapes = (7, 4), (2, 2, 4 // groups, 4), (4,), (kmap.num_out, 4)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def convolve(x, weight, bias, residual):
        options = {"residual": residual, "activation": activation} if activation else {}
        return sparse.conv(x, weight, kmap, bias, groups=groups, **options)

    assert torch.autograd.gradcheck(convolve, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(convolve, inputs, fast_mode=True)


@pytest.mark.parametrize("training", [True, False])
def test_autocast_narrows_as_for_a_dense_convolution(training):
    model, x = UNet().train(training), make_tensor()
    with torch.set_grad_enabled(training):
        expected = model(x.features, x.coords)
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x.features, x.coords)
    assert output.dtype == torch.bfloat16
    assert_close(output.float(), expected, atol=0.03, rtol=0.03)
    if training:
        output.sum().backward()
        assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("training", "fullgraph"),
    [
        (True, True),
        pytest.param(True, False, marks=pytest.mark.slow),
        pytest.param(False, True, marks=pytest.mark.slow),
    ],
)
def test_compile_runs_a_whole_network_on_scans_of_any_size(training, fullgraph):
    torch.compiler.reset()
    model = UNet().train(training)
    twin = copy.deepcopy(model)
    compiled = torch.compile(
        twin, fullgraph=fullgraph, backend="aot_eager" if training else "inductor"
    )
    for rows in (200, 150, 170):
        x = make_tensor(rows)
        with torch.set_grad_enabled(training):
            outputs = [network(x.features, x.coords) for network in (compiled, model)]
        assert_close(*outputs)
        for output in outputs if training else ():
            output.square().mean().backward()
    assert_close(*([p.grad for p in network.parameters()] for network in (twin, model)))


def test_layers_on_the_same_sites_share_their_maps():
    model, x = UNet(), make_tensor()
    with counted_ops() as counts:
        model(x.features, x.coords)
    assert (counts["gatherops::sparse_kernel_map"], counts["gatherops::sparse_conv"]) == (4, 6)


def test_modules_equal_torchs_dense_ones_at_their_sites():
    x = make_tensor()
    window = {"stride": (2, 1, 3), "padding": 1, "dilation": (1, 2, 1)}
    conv, up = nn.Conv3d(4, 5, 3, **window), nn.ConvTranspose3d(4, 5, 2, 2, output_padding=1)
    subm = nn.SubMConv3d(4, 5, 3, dilation=2)
    dense = x.dense()
    expected = {
        conv: F.conv3d(dense, conv.weight.permute(4, 3, 0, 1, 2), conv.bias, **window),
        subm: F.conv3d(dense, subm.weight.permute(4, 3, 0, 1, 2), subm.bias, 1, 2, 2),
        up: F.conv_transpose3d(dense, up.weight.permute(3, 4, 0, 1, 2), up.bias, 2, 0, 1),
        nn.MaxPool3d(2): F.max_pool3d(dense.where(dense != 0, -torch.inf), 2),
        nn.AvgPool3d(2): F.avg_pool3d(dense, 2) / F.avg_pool3d((dense != 0).float(), 2),
    }
    for layer, result in expected.items():
        y = layer(x)
        assert y.spatial_shape == result.shape[2:]
        assert_close(y.features, result.movedim(1, -1)[tuple(y.coords.long().T)])


def test_dense_round_trips_and_takes_the_lowest_of_repeated_rows():
    dense = make_tensor().dense()
    assert dense.shape == (2, 4, *SHAPE)
    assert torch.equal(SparseTensor.from_dense(dense).dense(), dense)
    features = torch.tensor([[1.0], [2.0]], requires_grad=True)
    repeated = SparseTensor(features, torch.tensor([[0, 1], [0, 1]]), [2], batch_size=2).dense()
    assert repeated.tolist() == [[[0, 1]], [[0, 0]]]
    repeated.sum().backward()
    assert features.grad.tolist() == [[1], [0]]


def test_an_empty_tensor_trains_to_zero_gradients():
    model = UNet()
    model(torch.zeros(0, 4), torch.zeros(0, 4, dtype=torch.int32)).sum().backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_the_state_is_weight_and_bias_and_modules_pickle():
    layer = nn.Conv2d(3, 5, (1, 2), dtype=torch.float64)
    assert {k: v.shape for k, v in layer.state_dict().items()} == {
        "weight": (1, 2, 3, 5),
        "bias": (5,),
    }
    model, x = UNet().eval(), make_tensor()
    restored = pickle.loads(pickle.dumps(model))
    assert torch.equal(restored(x.features, x.coords), model(x.features, x.coords))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: nn.InverseConv3d(4, 4, 2)(x), ValueError, "layer that changed the sites"),
        (lambda x: nn.InverseConv3d(4, 4, 3)(nn.AvgPool3d(2)(x)), ValueError, "layer it undoes"),
        (lambda x: nn.Conv2d(4, 4, 3)(x), ValueError, "2 spatial axes"),
        (lambda x: nn.Conv3d(4, 4, 3)(x.features), TypeError, "must be a SparseTensor"),
        (lambda x: x + make_tensor(), ValueError, "same coordinates"),
        (lambda x: x.with_features(x.features[1:]), ValueError, r"shape \[200, C\]"),
        (lambda x: SparseTensor(x.features[1:], x.coords, SHAPE), ValueError, "one row for each"),
        (lambda x: SparseTensor(x.features, x.coords, SHAPE, 1).dense(), ValueError, "batch_size"),
    ],
)
def test_modules_and_tensors_name_what_is_wrong(call, error, text):
    with pytest.raises(error, match=text):
        call(make_tensor())


def run_layer(coords, features, weight):
    return sparse.conv(features, weight, sparse.kernel_map(coords, (30,) * 3, 3, stride=2))


def test_calls_are_safe_from_threads():
    inputs = random_coords(20_000, (30,) * 3), torch.randn(20_000, 8), torch.randn(3, 3, 3, 8, 8)
    expected = run_layer(*inputs)
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(pool.map(lambda _: run_layer(*inputs), range(8)), [expected] * 8)
