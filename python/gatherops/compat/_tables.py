"""Which module names each drop-in serves, and from which of our modules."""

from typing import NamedTuple


class Part(NamedTuple):
    """Modules that are either all ours or all the installed library's.

    Attributes:
        sources: For each, whose `__all__` it has. None is an empty package.
        yields: Whether an installed copy that imports always comes first.
        without_gpu: Whether it is served only where there is no GPU.
        comes_last: Whether any other module of the same name comes first, even a broken one.
    """

    sources: dict[str, str | None]
    yields: bool = False
    without_gpu: bool = False
    comes_last: bool = False


def _each(prefix: str, names: str, source: str) -> dict[str, str | None]:
    return {prefix + name: source for name in names.split()}


def _extensions(package: str, sources: dict[str, str], *, yields: bool = False) -> list[Part]:
    """Compiled modules inside the user's own packages, of which a build may have any."""
    return [Part({f"{package}.{name}": source}, yields) for name, source in sources.items()]


_MINKOWSKI = """
    Broadcast ChannelwiseConvolution Common Convolution CoordinateManager Interpolation
    KernelGenerator Network Nonlinearity Normalization Ops Pooling Pruning SparseTensor Tensor
    TensorField Union
"""
_MX_DRIVING = """
    common detection fused point preprocess spconv modules modules.roi_point_pool_3d
    modules.sparse_conv modules.sparse_modules modules.sparse_structure modules.voxelization
"""
_MX_DRIVING_OPS = """
    bev_pool box_iou boxes_overlap_bev deform_conv2d furthest_point_sampling
    furthest_point_sampling_with_dist group_points knn modulated_deform_conv2d
    multi_scale_deformable_attn nms3d nms3d_normal npu_dynamic_scatter npu_points_in_box
    npu_points_in_box_all roiaware_pool3d roipoint_pool3d scatter_add scatter_max scatter_mean
    sigmoid_focal_loss three_interpolate three_nn voxelization
"""
_BACKBONES = "backbones backbones.modules backbones.modules.blocks backbones.resnet backbones.unet"
_OPENPCDET = {
    "bev_pool.bev_pool_ext": "_shared.bev_pool",
    "ingroup_inds.ingroup_inds_cuda": "_openpcdet.ingroup_inds",
    "iou3d_nms.iou3d_nms_cuda": "_openpcdet.iou3d_nms",
    "pointnet2.pointnet2_batch.pointnet2_batch_cuda": "_openpcdet.pointnet2_batch",
    "pointnet2.pointnet2_stack.pointnet2_stack_cuda": "_openpcdet.pointnet2_stack",
    "roiaware_pool3d.roiaware_pool3d_cuda": "_openpcdet.roiaware_pool3d",
    "roipoint_pool3d.roipoint_pool3d_cuda": "_openpcdet.roipoint_pool3d",
}
_BEVFUSION = {"bev_pool.bev_pool_ext": "_shared.bev_pool", "voxel.voxel_layer": "_bevfusion"}
# These only import. Forks of mmdetection3d 0.x give the same names other axis orders.
_OLD_MMDET3D = """
    ball_query.ball_query_ext furthest_point_sample.furthest_point_sample_ext
    gather_points.gather_points_ext group_points.group_points_ext interpolate.interpolate_ext
    iou3d.iou3d_cuda knn.knn_ext paconv.assign_score_withk_ext roiaware_pool3d.roiaware_pool3d_ext
    spconv.sparse_conv_ext voxel.voxel_layer
"""


def _kitti_evaluator(package: str) -> Part:
    return Part({f"{package}.rotate_iou": "_shared.kitti_iou"}, without_gpu=True)


DROP_INS: dict[str, list[Part]] = {
    "MinkowskiEngine": [
        Part(
            {
                "MinkowskiEngine": "_minkowski",
                **_each("MinkowskiEngine.Minkowski", _MINKOWSKI, "_minkowski"),
                "MinkowskiEngine.MinkowskiFunctional": "_minkowski.functional",
                # MinkowskiEngine puts its own folder on the path.
                **_each("Minkowski", _MINKOWSKI, "_minkowski"),
                "MinkowskiFunctional": "_minkowski.functional",
                **_each(
                    "",
                    "sparse_matrix_functions MinkowskiEngine.sparse_matrix_functions",
                    "_minkowski",
                ),
                "MinkowskiEngineBackend": None,
                "MinkowskiEngineBackend._C": "_minkowski.backend",
                "MinkowskiEngine.modules": None,
                "MinkowskiEngine.modules.senet_block": "_minkowski.senet_block",
                **_each("MinkowskiEngine.utils.", "gradcheck summary", "_minkowski.summary"),
                "MinkowskiEngine.modules.resnet_block": "_minkowski.resnet_block",
                "MinkowskiEngine.utils": "_minkowski.utils",
                **_each(
                    "MinkowskiEngine.utils.", "collation init quantization", "_minkowski.utils"
                ),
            }
        ),
        Part(
            {"utils": "_minkowski.utils", "utils.gradcheck": "_minkowski.summary"}, comes_last=True
        ),
    ],
    "MultiScaleDeformableAttention": [
        Part({"MultiScaleDeformableAttention": "_mmcv.ms_deform_attn"})
    ],
    # Mask2Former imports it, and calls nothing in it.
    "detectron2._C": [Part({"detectron2._C": "_shared.lacking"})],
    "flash_attn": [
        Part(
            {
                "flash_attn": "_flash_attn",
                "flash_attn.bert_padding": "_flash_attn.bert_padding",
                "flash_attn.flash_attn_interface": "_flash_attn.interface",
                "flash_attn.layers": None,
                "flash_attn.layers.rotary": "_flash_attn.rotary_layer",
                "flash_attn.ops": None,
                "flash_attn.ops.triton": None,
                "flash_attn.ops.triton.rotary": "_flash_attn.rotary",
                "flash_attn_2_cuda": "_flash_attn.extension",
            }
        )
    ],
    "groundingdino._C": [Part({"groundingdino._C": "_mmcv.ms_deform_attn"})],
    "mmcv._ext": [Part({"mmcv._ext": "_mmcv.extension"})],
    "mmdet3d": [
        *_extensions("projects.BEVFusion.bevfusion.ops", _BEVFUSION),
        *_extensions(
            "mmdet3d.ops", dict.fromkeys(_OLD_MMDET3D.split(), "_shared.lacking"), yields=True
        ),
        _kitti_evaluator("mmdet3d.evaluation.functional.kitti_utils"),
        _kitti_evaluator("mmdet3d.core.evaluation.kitti_utils"),
    ],
    "mx_driving": [
        Part(
            {
                "mx_driving": "_mx_driving",
                "mx_driving._C": "_mx_driving.extension",
                **_each("mx_driving.", _MX_DRIVING, "_mx_driving"),
                "mx_driving.ops": None,
                **_each("mx_driving.ops.", _MX_DRIVING_OPS, "_mx_driving"),
            }
        )
    ],
    "pcdet": [
        *_extensions("pcdet.ops", _OPENPCDET),
        Part({"pcdet.version": "_openpcdet.version"}, yields=True),
        _kitti_evaluator("pcdet.datasets.kitti.kitti_object_eval_python"),
    ],
    "pointops": [Part({"pointops": "_pointops"})],
    "spconv": [
        Part(
            {
                "spconv": "_spconv.top_level",
                "spconv.constants": "_spconv.constants",
                "spconv.core": "_spconv",
                "spconv.utils": "_spconv.utils",
                "spconv.pytorch": "_spconv.pytorch",
                **_each(
                    "spconv.pytorch.", "conv core identity modules pool tables", "_spconv.pytorch"
                ),
                "spconv.pytorch.functional": "_spconv.functional",
                "spconv.pytorch.ops": "_spconv.ops",
                "spconv.pytorch.utils": "_spconv.utils",
            }
        ),
        # The real one's tensors work too, and programs use it for more.
        Part({"cumm": None, "cumm.tensorview": "_spconv.tensorview"}, yields=True),
    ],
    "torch_cluster": [Part({"torch_cluster": "_torch_cluster"})],
    "torch_scatter": [
        Part(
            {
                "torch_scatter": "_torch_scatter",
                **_each(
                    "torch_scatter.", "composite scatter segment_coo segment_csr", "_torch_scatter"
                ),
                "torch_scatter.utils": "_torch_scatter.reductions",
            }
        )
    ],
}
# Its versions give the same names other meanings.
TORCHSPARSE = {
    "1.4": Part(
        {
            "torchsparse": "_torchsparse",
            **_each("torchsparse.", "nn nn.modules", "_torchsparse.nn"),
            "torchsparse.nn.functional": "_torchsparse.functional",
            "torchsparse.nn.utils": "_torchsparse.nn_utils",
            **_each("torchsparse.", "operators tensor", "_torchsparse.tensor"),
            **_each("torchsparse.", "utils utils.collate utils.quantize", "_torchsparse.utils"),
        }
    ),
    "2.1": Part(
        {
            "torchsparse": "_torchsparse2",
            **_each(
                "torchsparse.",
                _BACKBONES,
                "_torchsparse2.backbones",
            ),
            "torchsparse.backend": "_torchsparse2.backend",
            "torchsparse.backends": "_torchsparse2.backends",
            **_each("torchsparse.", "nn nn.modules", "_torchsparse2.nn"),
            **_each(
                "torchsparse.nn.modules.", "activation conv crop norm pooling", "_torchsparse2.nn"
            ),
            "torchsparse.nn.functional": "_torchsparse2.functional",
            **_each(
                "torchsparse.nn.functional.",
                "activation conv count crop devoxelize hash pooling query voxelize",
                "_torchsparse2.functional",
            ),
            **_each(
                "torchsparse.nn.functional.conv.", "conv_config conv_mode", "_torchsparse2.config"
            ),
            **_each("torchsparse.nn.", "utils utils.apply utils.kernel", "_torchsparse.nn_utils"),
            **_each("torchsparse.", "operators tensor utils.tensor_cache", "_torchsparse2.tensor"),
            **_each(
                "torchsparse.",
                "utils utils.collate utils.quantize utils.to_dense utils.utils",
                "_torchsparse2.utils",
            ),
        }
    ),
}
