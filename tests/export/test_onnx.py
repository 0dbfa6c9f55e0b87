"""gatherops.onnx.export, in a real ONNX Runtime and at other sizes than those exported."""

import shutil
import subprocess
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import nn
from torch.nn.functional import pad
from torch.testing import assert_close

import gatherops
import strided_networks
import tiny_detectors
from deform_attn_oracle import make_problem
from gatherops import boxes, points, sparse
from gatherops._ops.sparse.kernel_map import map_tensors
from gatherops.compat._spconv import functional as spconv_functional
from gatherops.compat._spconv import pytorch as spconv
from helpers import assert_same_bits, needs_torch, sweep
from sparse_oracle import random_coords
from test_export import Detector, Sampler, assert_same_answer, stock_and_patched

pytestmark = needs_torch("2.7", "gatherops.onnx.export refuses it")
FREE = getattr(torch.export.Dim, "DYNAMIC", None)
GRID = (9, 12, 12)
LEVELS = ((6, 7), (3, 4))
PLUGIN = "MultiscaleDeformableAttnPlugin_TRT"


class Calling(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, inputs):
        return self.function(*inputs)


def export(function, inputs, free_axes, *modules, **options):
    shapes = [dict.fromkeys(axes, FREE) for axes in free_axes]
    model = Calling(function, *modules).eval()
    return gatherops.onnx.export(model, (list(inputs),), dynamic_shapes=(shapes,), **options)


def session_of(model, library=True, threads=2):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if library:
        options.register_custom_ops_library(gatherops.onnx.library_path())
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [slot.name for slot in session.get_inputs()]

    def run(*tensors):
        feed = {name: x.contiguous().numpy() for name, x in zip(names, tensors, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    return run


def our_nodes(model):
    return Counter(node.op_type for node in model.graph.node if node.domain)


def sampling_inputs(dtype=torch.float32, **sizes):
    problem = make_problem(**sizes)
    points = problem.locations, problem.weights
    if "points" not in sizes:
        points = (x.unflatten(3, (2, 4)) for x in points)
    return problem.value.to(dtype), *points


BY_SAMPLE_AND_QUERY = [(0,), (0, 1), (0, 1)]


@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        (torch.float32, {}, {}),
        (torch.float16, {"points": (3, 2)}, {"points_per_level": [3, 2], "mode": "discrete"}),
    ],
)
def test_deform_attn_runs_our_kernel_or_else_its_formula(dtype, sizes, options, tmp_path):
    sampler = Sampler(**options)
    path = tmp_path / "sampler.onnx"
    model = export(sampler, sampling_inputs(dtype, **sizes), BY_SAMPLE_AND_QUERY, path=path)
    onnx.checker.check_model(model)
    assert our_nodes(model) == {"DeformAttn": 1}
    for batch, queries in ((3, 200), (1, 1)):
        other = sampling_inputs(dtype, batch=batch, queries=queries, **sizes)
        expected = [sampler(*other)]
        assert_same_bits(session_of(path)(*other), expected)
        assert_same_bits(session_of(path, threads=1)(*other), expected)
        assert_close(session_of(path, library=False)(*other), expected)


def test_one_function_serves_every_form_of_fused_node():
    def both(value, offsets, logits, boxes, shapes, starts):
        with_boxes = gatherops.fused_deform_attn(
            value, shapes, boxes, offsets, logits, level_start_index=starts, box_scale=0.3
        )
        points = [
            gatherops.fused_deform_attn(x, LEVELS, boxes[..., :2], offsets, logits)
            for x in (value, -value)
        ]
        return [with_boxes, *points]

    def inputs(shapes, starts, **sizes):
        value, offsets, logits = sampling_inputs(**sizes)
        tables = torch.tensor(shapes).int(), torch.tensor(starts)
        return value, offsets, logits, torch.rand(*offsets.shape[:2], 1, 4), *tables

    model = export(both, inputs(LEVELS, [0, 42]), [*BY_SAMPLE_AND_QUERY, (0, 1), (), ()])
    assert (our_nodes(model), len(model.functions)) == ({"FusedDeformAttn": 3}, 1)
    other = inputs([[5, 2], [4, 9]], [40, 1], batch=3, queries=11)
    run = session_of(model)
    assert_same_bits(run(*other), both(*other))
    assert_close(session_of(model, library=False)(*other), both(*other))

    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*fused_deform_attn: .*spatial_shapes"):
        run(*inputs([[50, 2], [4, 9]], [0, 1]))
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*must have shape"):
        run(other[0][:2], *other[1:])
    assert_same_bits(run(*other), both(*other))


@pytest.mark.parametrize(
    "family", sweep(["deformable_detr", "rt_detr_v2", "d_fine"], ["deformable_detr"])
)
def test_a_patched_detector_runs_at_another_batch_size(family, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # ONNX has no assertions.
    stock, inputs, layers = tiny_detectors.build(family)
    stock, patched = stock_and_patched(Detector(stock))
    images = inputs["pixel_values"]
    model = gatherops.onnx.export(patched, (images,), dynamic_shapes=[{0: FREE}])
    assert our_nodes(model) == {"FusedDeformAttn": layers}
    other = torch.randn(len(images) + 1, *images.shape[1:])
    for library in (True, False):
        boxes, expected = session_of(model, library)(other)[0], stock(other)
        # Queries whose scores tie come in any order.
        order = torch.cdist(expected, boxes).argmin(2, keepdim=True)
        assert_same_answer(boxes.take_along_dim(order, 1), expected)


def native_unet():
    layers = sparse.nn
    return sparse.SparseTensor, [
        layers.Sequential(layers.SubMConv3d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU()),
        layers.Sequential(
            layers.Conv3d(8, 8, 3, 2, 1),
            layers.SubMConv3d(8, 8, 3, groups=8),
            layers.SubMConv3d(8, 8, 3, bias=False),
            layers.InverseConv3d(8, 8, 3),
        ),
        layers.Sequential(layers.SubMConv3d(16, 3, 3), layers.MaxPool3d(2)),
    ]


def spconv_unet():
    return spconv.SparseConvTensor, [
        spconv.SparseSequential(
            spconv.SubMConv3d(4, 8, 3, indice_key="fine"), nn.BatchNorm1d(8), nn.ReLU()
        ),
        spconv.SparseSequential(
            spconv.SparseConv3d(8, 8, 3, 2, 1, indice_key="down"),
            spconv.SubMConv3d(8, 8, 3, indice_key="coarse"),
            spconv.SubMConv3d(8, 8, 3, bias=False, indice_key="coarse"),
            spconv.SparseInverseConv3d(8, 8, 3, "down"),
        ),
        spconv.SparseSequential(
            spconv.SubMConv3d(16, 3, 3, indice_key="fine"), spconv.SparseMaxPool3d(2)
        ),
    ]


@pytest.mark.parametrize("build", [native_unet, spconv_unet])
def test_a_sparse_unet_shares_its_maps_and_runs_on_any_cloud(build):
    kind, parts = build()
    stem, inner, head = parts

    def unet(features, coords):
        skip = stem(kind(features, coords, GRID, 2))
        up = inner(skip)
        joined = torch.cat([skip.features, up.features], 1)
        output = head(
            up.with_features(joined) if build is native_unet else up.replace_feature(joined)
        )
        return [output.features, output.dense()]

    def cloud(rows):
        return torch.randn(rows, 4), random_coords(rows, GRID).int()

    model = export(unet, cloud(50), [(0,), (0,)], *parts)
    # Two submanifold maps, the strided one, the pool's, and that of dense().
    assert our_nodes(model) == {"KernelMap": 5, "SparseConv": 6, "SparsePool": 2}
    run = session_of(model)
    for rows in (700, 1, 0):
        other = cloud(rows)
        with torch.no_grad():
            assert_close(run(*other), unet(*other))
    features, coords = cloud(9)
    with pytest.raises(Exception, match=r"kernel_map: .*got 99"):
        run(features, coords.index_fill(1, torch.tensor([2]), 99))
    with pytest.raises(Exception, match=r"sparse.conv: features must have shape"):
        run(features[:5], coords)


@pytest.mark.parametrize("library", strided_networks.LIBRARIES)
def test_the_strided_drop_ins_run_on_any_cloud(library):
    network = strided_networks.Network(library).eval()
    run = session_of(export(network, strided_networks.cloud(50), [(0,), (0,)], network))
    for rows in (300, 1):
        other = strided_networks.cloud(rows)
        with torch.no_grad():
            assert_close(run(*other), [network(*other)], atol=1e-4, rtol=1e-4)


def test_voxels_and_every_other_kind_of_map():
    weight = torch.randn(2, 4, 4)

    def network(points):
        voxels = sparse.voxelize(points, (0.1, 0.2, 0.1), (0, 0, 0, 0.7, 1, 1), max_voxels=90)
        kept = sparse.voxelize(points, 0.5, (0, 0, 0, 1, 1, 1), max_points=3)
        coords, x = pad(voxels.coords, (1, 0)).long(), voxels.features
        offsets = torch.tensor([[0, 0, 0], [1, 0, -1]])
        onto = sparse.kernel_map(coords, None, out_coords=coords + 0, offsets=offsets)
        up = sparse.kernel_map(coords, (7, 5, 10), 2, stride=2, transposed=True)
        rows = torch.arange(points.shape[0])
        listed = sparse.KernelMap.from_pairs(
            rows, rows % 3, rows % 2, num_in=points.shape[0], num_out=3, kernel_size=2
        )
        return [
            *voxels,
            kept.features,
            sparse.conv(x, weight, onto, residual=x, activation="relu"),
            sparse.avg_pool(x, up),
            up.out_coords,
            sparse.conv(points, weight, listed),
        ]

    run = session_of(export(network, [torch.rand(40, 4)], [(0,)]))
    points = torch.rand(300, 4)
    assert_same_bits(run(points), network(points))


def test_a_map_that_a_graph_has_spoilt_is_refused():
    kmap = sparse.kernel_map(random_coords(20, GRID), GRID, 3, submanifold=True)
    tensors = [torch.randn(20, 2), *(x.clone() for x in map_tensors("", kmap))]
    run = session_of(
        export(lambda x, *rest: torch.ops.gatherops.sparse_pool(x, True, *rest), tensors, [()] * 8)
    )
    assert_same_bits(run(*tensors), [sparse.max_pool(tensors[0], kmap)])
    tensors[4][0] = 10**9
    with pytest.raises(Exception, match="kmap must be as it was built"):
        run(*tensors)


def test_what_cannot_be_exported_is_named_and_writes_nothing(tmp_path):
    path = tmp_path / "model.onnx"
    q = torch.randn(1, 3, 2, 8)
    with pytest.raises(ValueError, match=r"onnxruntime can run, got gatherops\.attention"):
        export(lambda q: gatherops.attention(q, q, q), [q], [()], path=path)
    with pytest.raises(ValueError, match="target must be"):
        export(torch.neg, [q], [()], path=path, target="openvino")
    assert not list(tmp_path.iterdir())


def test_the_library_needs_no_python(tmp_path):
    copy = shutil.copy(gatherops.onnx.library_path(), tmp_path / "libgatherops_onnxruntime.so")
    alone = {"LD_PRELOAD": str(copy), "LD_BIND_NOW": "1"}
    process = subprocess.run([shutil.which("true")], env=alone, capture_output=True, check=True)
    assert not process.stderr
    defined = subprocess.check_output(["nm", "-DC", "--defined-only", copy], text=True)
    assert "RegisterCustomOps" in defined
    assert "gatherops::attention(" not in defined


class MultiscaleDeformableAttnPlugin_TRT(OpRun):
    """The plugin's contract, computed by our own operator."""

    op_domain = "trt.plugins"

    def _run(self, value, shapes, starts, locations, weights, plugin_version, plugin_namespace):
        assert (plugin_version, plugin_namespace) == ("2", "")
        assert value.dtype == locations.dtype == weights.dtype in (np.float32, np.float16)
        assert shapes.dtype == starts.dtype == np.int32
        (batch, _, heads, channels), (_, queries, _, levels, points) = value.shape, weights.shape
        assert (shapes.shape, starts.shape) == ((levels, 2), (levels,))
        assert locations.shape == (batch, queries, heads, levels, points, 2)
        tensors = (torch.tensor(x) for x in (value, shapes, locations, weights))
        output = gatherops.deform_attn(*tensors, level_start_index=torch.tensor(starts))
        return (output.view(batch, queries, heads, channels).numpy(),)


def on_the_contract(model, *tensors):
    assert not model.functions  # A body would win over the plugin.
    evaluator = ReferenceEvaluator(model, new_ops=[MultiscaleDeformableAttnPlugin_TRT])
    feed = {slot.name: x.numpy() for slot, x in zip(model.graph.input, tensors, strict=True)}
    return torch.from_numpy(evaluator.run(None, feed)[0])


def fused(value, offsets, logits):
    return gatherops.fused_deform_attn(value, LEVELS, offsets[:, :, 0, :, 0], offsets, logits)


@pytest.mark.parametrize(
    ("function", "dtype", "sizes"),
    [
        (Sampler(), torch.float32, {}),
        (Sampler(points_per_level=[2, 2]), torch.float16, {"points": (2, 2)}),
        (fused, torch.float32, {}),
    ],
)
def test_the_tensorrt_node_keeps_the_plugins_contract(function, dtype, sizes):
    model = export(
        function, sampling_inputs(dtype, **sizes), BY_SAMPLE_AND_QUERY, target="tensorrt"
    )
    onnx.checker.check_model(model)
    assert our_nodes(model) == {PLUGIN: 1}
    other = sampling_inputs(dtype, batch=3, queries=9, **sizes)
    assert_close(on_the_contract(model, *other), function(*other))


def test_what_the_tensorrt_plugin_lacks_takes_standard_operators():
    sampler = Sampler(points_per_level=[3, 2], mode="discrete")
    inputs = sampling_inputs(points=(3, 2))
    with pytest.warns(UserWarning, match="does not take discrete sampling or unequal numbers"):
        model = export(sampler, inputs, [()] * 3, target="tensorrt")
    assert not our_nodes(model)
    assert_close(session_of(model, library=False)(*inputs), [sampler(*inputs)])


@pytest.mark.slow
def test_a_patched_detector_gets_the_tensorrt_plugin():
    stock, inputs, layers = tiny_detectors.build("deformable_detr")
    patched = Detector(stock).eval()
    gatherops.patch(patched)
    images = inputs["pixel_values"]
    model = gatherops.onnx.export(patched, (images,), target="tensorrt")
    assert our_nodes(model) == {PLUGIN: layers}
    assert_same_answer(on_the_contract(model, images), patched(images))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_function_serves_every_form_of_plain_node(dtype):
    def forms(value, locations, weights, starts):
        def call(counts, **options):
            return gatherops.deform_attn(
                value, LEVELS, locations, weights, points_per_level=counts, **options
            )

        by_level = (x.unflatten(3, (2, 4)).float() for x in (locations, weights))
        narrow = gatherops.deform_attn(value[..., :3].float(), LEVELS, *by_level)
        return [
            call([6, 2]),
            call([2, 6], mode="discrete"),
            call([4, 4], level_start_index=starts),
            narrow,
        ]

    inputs = [x.to(dtype) for x in sampling_inputs(points=(4, 4))] + [torch.tensor([12, 0])]
    model = export(forms, inputs, [()] * 4)
    onnx.checker.check_model(model, full_check=True)
    assert [(f.name, f.overload) for f in model.functions] == [("DeformAttn", "")]
    inputs[1][0, 0, 0, :3, 0] = torch.tensor([torch.nan, torch.inf, -9.0])
    assert_same_bits(session_of(model)(*inputs), forms(*inputs))
    assert_close(session_of(model, library=False)(*inputs), forms(*inputs))


@pytest.mark.parametrize(
    "ours",
    [True, pytest.param(False, marks=needs_torch("2.8", "its exporter does not say that it runs"))],
    ids=["function", "torch.onnx.export"],
)
def test_a_formula_refuses_levels_that_do_not_fit_the_value(ours):
    value, *points = sampling_inputs()
    inputs = [value, torch.tensor(LEVELS), *points]
    if ours:
        model = export(gatherops.deform_attn, inputs, [()] * 4)
    else:
        module = Calling(gatherops.deform_attn).eval()
        model = torch.onnx.export(module, (inputs,), dynamo=True, verbose=False).model_proto
    run = session_of(model, library=False)
    assert_close(run(*inputs)[0], gatherops.deform_attn(*inputs))
    for height in (5, 7):
        with pytest.raises(Exception, match="out of data bounds"):
            run(value, torch.tensor([[height, 7], [3, 4]]), *points)


def test_a_graph_keeps_the_checks_on_rows():
    down = spconv.SparseConv3d(2, 2, 3, 2, 1, indice_key="a")
    up = spconv.SparseInverseConv3d(2, 2, 3, "a")

    def network(features, indices, shift, rows):
        y = down(spconv.SparseConvTensor(features, indices, GRID, 2))
        y.indices = y.indices + shift
        return sparse.gather(up(y).features, rows)

    inputs = [torch.randn(40, 2), random_coords(40, GRID), torch.zeros(4).int(), torch.arange(5)]
    run = session_of(export(network, inputs, [()] * 4, down, up))
    assert_close(run(*inputs)[0], network(*inputs))
    with pytest.raises(Exception, match="out of data bounds"):
        run(*inputs[:2], inputs[2] + 1, inputs[3])
    with pytest.raises(Exception, match="rows must be -1 or one of the 40 rows, got 40"):
        run(*inputs[:3], inputs[3] + 38)


def perceive(cars, cloud, offsets, coords, scores):
    """Every box, point and lookup node, with sizes that follow the inputs'."""
    count, batch = cloud.shape[0], {"point_offsets": offsets, "query_offsets": offsets}
    rows, distances = points.knn(cloud, cloud, 3, **batch)
    first_rows, inverse = sparse.unique(coords)
    total = sparse.add(*[sparse.SparseTensor(cloud, coords, GRID, 2)] * 2)
    return [
        boxes.iou(cars, cars),
        boxes.intersection(cars, cars, aligned=True),
        boxes.nms(cars, scores, 0.1, max_boxes=count),
        boxes.contains(cars, cloud, margin=0.1),
        boxes.first_containing(cars, cloud),
        points.ball_query(cloud, cloud, 0.5, 4, min_radius=0.1),
        points.farthest_points(cloud, count, point_offsets=offsets),
        sparse.find(coords, coords),
        sparse.gather(cloud, rows, distances),
        sparse.scatter(cloud, inverse, num_rows=count, reduce="min"),
        sparse.global_pool(cloud, inverse, count, "max"),
        first_rows,
        total.features,
        total.coords,
    ]


def scene(count, dtype, index_dtype):
    cars, cloud, scores = (torch.rand(x).to(dtype) for x in ((count - 9, 7), (count, 3), count - 9))
    coords = random_coords(count, (3, 3, 3), repeats=True, dtype=index_dtype)
    return cars, cloud, torch.tensor([0, 7, count]), coords, scores


@pytest.mark.parametrize(
    "dtypes",
    sweep([(torch.half, torch.int32), (torch.double, torch.int64)], [(torch.half, torch.int32)]),
)
def test_boxes_points_and_lookups_run_on_any_scene(dtypes):
    model = export(perceive, scene(30, *dtypes), [(0,), (0,), (), (0,), (0,)])
    assert len(our_nodes(model)) == 13
    other = scene(45, *dtypes)
    assert_same_bits(session_of(model)(*other), perceive(*other))


def test_spconvs_global_pools_and_sorted_sum():
    def network(features, indices):
        x = spconv.SparseConvTensor(features, indices, GRID, 2)
        pools = spconv.SparseGlobalAvgPool()(x), spconv.SparseGlobalMaxPool()(x)
        return [*pools, spconv_functional.sparse_add(x, x).features]

    first, other = ((torch.randn(n, 2), random_coords(n, GRID)) for n in (20, 33))
    assert_same_bits(session_of(export(network, first, [(0,)] * 2))(*other), network(*other))


@pytest.mark.parametrize("sizes", [(7, 30), (30, 7), (9, 9)])
def test_a_sum_on_other_sites_has_the_eager_order_of_rows(sizes):
    def add(*parts):
        tensors = (spconv.SparseConvTensor(*parts[i : i + 2], GRID, 2) for i in (0, 2))
        return spconv.functional.sparse_add_hash_based(*tensors).features

    def parts(sizes):
        return [x for n in sizes for x in (torch.randn(n, 2), random_coords(n, (3, 3, 3)))]

    shapes = ([{0: FREE}] * 4,)
    program = torch.export.export(
        Calling(add), (parts((5, 12)),), dynamic_shapes=shapes, strict=False
    )
    inputs = parts(sizes)
    assert_close(program.module()(inputs), add(*inputs))
