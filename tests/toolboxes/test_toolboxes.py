"""mmdetection and mmdetection3d, as PyPI has them, run by their own scripts."""

import os
import re
import subprocess

import pytest
import torch

import geometry_oracle
import scenes
from helpers import ROOT

pytestmark = pytest.mark.toolboxes
ENVIRONMENT = ROOT / "build" / "toolboxes"
RANGE = [0, -9.6, -3, 19.2, 9.6, 1]


def inside(toolbox, path):
    return next(ENVIRONMENT.glob(f"lib/*/site-packages/{toolbox}/.mim")) / path


def run(folder, toolbox, script, *arguments):
    """Returns the operators that served calls."""
    command = [ENVIRONMENT / "bin" / "python", "-m", "gatherops", "run", inside(toolbox, script)]
    variables = os.environ | {"PYTHONPATH": str(inside(toolbox, ""))}
    done = subprocess.run(
        [*command, *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return set(re.findall(r"(\w+) \d+", done.stderr.splitlines()[-1]))


def write_config(folder, base, **changes):
    lines = [f"{name} = {value!r}" for name, value in {"_base_": str(base), **changes}.items()]
    (folder / "config.py").write_text("\n".join(lines))


@pytest.mark.parametrize(
    "config",
    [
        "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
        "dino/dino-4scale_r50_8xb2-12e_coco.py",
    ],
)
def test_mmdetection_trains_and_evaluates_on_our_kernel(tmp_path, config):
    scenes.write_coco(tmp_path / "data" / "coco")
    write_config(
        tmp_path,
        inside("mmdet", "configs") / config,
        model={"backbone": {"init_cfg": None}, "encoder": {"num_layers": 1}},
        train_cfg={"max_epochs": 1},
    )
    served = run(tmp_path, "mmdet", "tools/train.py", "config.py")
    assert served == {"deform_attn", "deform_attn_backward"}


def test_second_learns_to_find_the_cars_of_one_scan(tmp_path):
    scenes.write_kitti(tmp_path / "data" / "kitti")
    places = "--root-path", "data/kitti", "--out-dir", "data/kitti"
    run(tmp_path, "mmdet3d", "tools/create_data.py", "kitti", *places)

    points = {"type": "LoadPointsFromFile", "coord_type": "LIDAR", "load_dim": 4, "use_dim": 4}
    packed = {"type": "Pack3DDetInputs", "keys": ["points", "gt_bboxes_3d", "gt_labels_3d"]}
    pipeline = [points, {"type": "LoadAnnotations3D"}, packed]
    # The default statistics would take a thousand steps to settle.
    quick = {"norm_cfg": {"type": "BN", "momentum": 0.2}}
    model = {
        "data_preprocessor": {"voxel_layer": {"point_cloud_range": RANGE}},
        "middle_encoder": {
            "sparse_shape": [41, 384, 384],
            "norm_cfg": {"type": "BN1d", "momentum": 0.2},
        },
        "backbone": {"layer_nums": [1, 1], **quick},
        "neck": quick,
        "bbox_head": {"anchor_generator": {"ranges": [[0, -9.6, -1.78, 19.2, 9.6, -1.78]] * 3}},
        "test_cfg": {"score_thr": 0.5},
    }
    loader = {"batch_size": 1, "num_workers": 0, "persistent_workers": False}
    write_config(
        tmp_path,
        inside("mmdet3d", "configs/second/second_hv_secfpn_8xb6-80e_kitti-3d-3class.py"),
        model=model,
        train_dataloader=loader | {"dataset": {"times": 120, "dataset": {"pipeline": pipeline}}},
        train_cfg={"max_epochs": 1},
        param_scheduler=[{"type": "CosineAnnealingLR", "T_max": 120, "by_epoch": False}],
        val_evaluator={"submission_prefix": "found"},
        randomness={"seed": 0},
    )
    served = run(tmp_path, "mmdet3d", "tools/train.py", "config.py")
    assert served >= {"voxelize", "sparse_conv", "sparse_conv_backward", "box_nms", "box_overlap"}

    lines = [
        line.split() for line in next(tmp_path.glob("found/**/*.txt")).read_text().splitlines()
    ]
    assert [line[0] for line in lines] == ["Car"] * len(scenes.CARS), lines
    h, w, length, x, y, z, turn = torch.tensor([list(map(float, line[8:15])) for line in lines]).T
    found = torch.stack([z, -x, h / 2 - y, length, w, h, -turn - torch.pi / 2], 1)
    height = scenes.GROUND + scenes.CAR[2] / 2
    cars = torch.tensor([[x, y, height, *scenes.CAR, heading] for x, y, heading in scenes.CARS])
    ious = geometry_oracle.iou(cars, found).amax(1)
    print("IoU of each car:", ious.tolist())
    assert ious.min() > 0.7
