"""Tiny data sets, made up, in the formats of KITTI and COCO."""

import json
import math

import numpy as np
from PIL import Image, ImageDraw

CAR = 3.9, 1.6, 1.56
GROUND = -1.7
# Each car's x, y and heading.
CARS = [(8.0, -3.0, 0.2), (15.0, 4.0, 1.4), (16.0, -5.0, -0.3)]
CAMERA = "720 0 610 0 0 720 170 0 0 0 1 0"
CALIBRATION = {
    **{f"P{index}": CAMERA for index in range(4)},
    "R0_rect": "1 0 0 0 1 0 0 0 1",
    "Tr_velo_to_cam": "0 -1 0 0 0 0 -1 0 1 0 0 0",
    "Tr_imu_to_velo": "1 0 0 0 0 1 0 0 0 0 1 0",
}


def _scan():
    random = np.random.default_rng(0)
    parts = [random.uniform((2, -9, GROUND - 0.05), (19, 9, GROUND), (2000, 3))]
    for x, y, heading in CARS:
        on_faces = random.uniform(-0.5, 0.5, (500, 3))
        on_faces[np.arange(500), random.integers(3, size=500)] = random.choice([-0.49, 0.49], 500)
        along, across, up = (on_faces * CAR).T
        place = complex(x, y) + (along + 1j * across) * np.exp(1j * heading)
        parts.append(np.stack([place.real, place.imag, GROUND + CAR[2] / 2 + up], 1))
    return np.pad(np.concatenate(parts), [(0, 0), (0, 1)]).astype(np.float32)


def _label(x, y, heading):
    column, turn = 610 - 720 * y / x, -heading - math.pi / 2
    numbers = 0, 0, turn, column - 60, 170, column + 60, 280, *CAR[::-1], -y, -GROUND, x, turn
    return " ".join(map(str, ["Car", *numbers]))


def write_kitti(root):
    """One scan, in every split."""
    texts = {f"ImageSets/{split}.txt": "000000\n" for split in ("train", "val", "test")}
    for split in ("training", "testing"):
        texts[f"{split}/calib/000000.txt"] = "".join(f"{k}: {v}\n" for k, v in CALIBRATION.items())
        texts[f"{split}/label_2/000000.txt"] = "".join(f"{_label(*car)}\n" for car in CARS)
        for folder in ("velodyne", "image_2"):
            (root / split / folder).mkdir(parents=True)
        _scan().tofile(root / split / "velodyne" / "000000.bin")
        Image.new("RGB", (1242, 375)).save(root / split / "image_2" / "000000.png")
    for name, text in texts.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)


def write_coco(root):
    """One picture of a square, which is a person."""
    (root / "annotations").mkdir(parents=True)
    picture = Image.new("RGB", (320, 240), "gray")
    ImageDraw.Draw(picture).rectangle([40, 50, 140, 150], "red")
    square = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [40, 50, 100, 100], "area": 1e4}
    square |= {"iscrowd": 0, "segmentation": [[40, 50, 140, 50, 140, 150, 40, 150]]}
    contents = {
        "info": {},
        "images": [{"id": 1, "file_name": "0.jpg", "width": 320, "height": 240}],
        "annotations": [square],
        "categories": [
            {"id": index, "name": "person" if index == 1 else str(index)} for index in range(1, 81)
        ],
    }
    for split in ("train2017", "val2017"):
        (root / split).mkdir()
        picture.save(root / split / "0.jpg")
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(contents))
