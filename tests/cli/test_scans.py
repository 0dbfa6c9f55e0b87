"""A scan reads as the points that were saved, or the error names the cause."""

import gzip
import io
import sys

import numpy as np
import pytest
from pypcd4 import Encoding, PointCloud

from gatherops import lidar

POINTS = np.random.default_rng(0).uniform((-50, -50, -2, 0), (50, 50, 1, 1), (840, 4)).astype("f4")
RINGS = np.c_[POINTS, np.arange(840) % 32].astype("f4")
DARK = POINTS * np.float32([1, 1, 1, 0])


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def pcd(encoding, points=POINTS, fields=("x", "y", "z", "intensity")):
    cloud = PointCloud.from_points(points, tuple(fields), [np.float32] * len(fields))
    cloud.save(file := io.BytesIO(), encoding)
    return file.getvalue()


def ply(form, kind="float", dtype="<f4", points=POINTS, fields=("x", "y", "z", "intensity")):
    lines = ["ply", f"format {form} 1.0", "comment a scan", f"element vertex {len(points)}"]
    header = "\n".join([*lines, *(f"property {kind} {name}" for name in fields), "end_header\n"])
    rows = "".join(" ".join(map(str, row)) + "\n" for row in points).encode()
    return header.encode() + (rows if form == "ascii" else points.astype(dtype).tobytes())


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return lidar.read_scan(tmp_path / name, COLUMNS.get(name)).numpy()


COLUMNS = dict.fromkeys(("kitti.bin", "few.bin", "one.bin", "dark.bin", "cut.bin", "said.npy"), 4)
COLUMNS |= {"two.bin": 2, "xyz.bin": 3, "nuscenes.pcd.bin": 5, "six.f32": 6}
READABLE = {
    "kitti.bin": (POINTS.tobytes(), POINTS),
    "few.bin": (POINTS[:5].tobytes(), POINTS[:5]),
    "one.bin": (POINTS[:1].tobytes(), POINTS[:1]),
    "dark.bin": (DARK.tobytes(), DARK),
    "xyz.bin": (POINTS[:, :3].tobytes(), DARK),
    "six.f32": (np.c_[RINGS, POINTS[:, 3]].tobytes(), POINTS),
    "nuscenes.pcd.bin": (RINGS.tobytes(), POINTS),
    "float64.npy": (npy(POINTS.astype("f8")), POINTS),
    "fortran.npy": (npy(np.asfortranarray(RINGS)), POINTS),
    "big_endian.npy": (npy(POINTS.astype(">f4")), POINTS),
    "xyz.npy": (npy(POINTS[:, :3]), DARK),
    "fields.npy": (npy(np.rec.fromarrays(POINTS.T[::-1], names="Intensity,Z,Y,X")), POINTS),
    "npy_misnamed.bin": (npy(POINTS), POINTS),
    **{f"{encoding.value}.pcd": (pcd(encoding), POINTS) for encoding in Encoding},
    "windows.PCD": (b"\xef\xbb\xbf" + pcd(Encoding.ASCII).replace(b"\n", b"\r\n"), POINTS),
    "older.pcd": (pcd(Encoding.BINARY).replace(b"VERSION 0.7", b"VERSION .5"), POINTS),
    "padded.pcd": (pcd(Encoding.ASCII).replace(b" ", b"   ").replace(b"\n", b" \n"), POINTS),
    "xyz.pcd": (pcd(Encoding.BINARY, POINTS[:, :3], "xyz"), DARK),
    "reordered.pcd": (pcd(Encoding.BINARY, POINTS[:, ::-1], ("intensity", *"zyx")), POINTS),
    "ascii.ply": (ply("ascii"), POINTS),
    "windows.ply": (ply("ascii").replace(b"\n", b"\r\n"), POINTS),
    "binary.ply": (ply("binary_little_endian"), POINTS),
    "big_doubles.ply": (ply("binary_big_endian", "double", ">f8"), POINTS),
    "normals.ply": (ply("ascii", fields=("x", "y", "z", "nx")), DARK),
}
REFUSED = {
    "empty.bin": (b"", "empty"),
    "cut.bin": (POINTS.tobytes()[:-8], "end inside a record"),
    "unsaid.bin": (POINTS.tobytes(), "--columns: 4 for KITTI"),
    "unsaid.pcd.bin": (RINGS.tobytes(), "--columns"),
    "two.bin": (POINTS.tobytes(), "--columns must be from 3"),
    "said.npy": (npy(POINTS), "leave --columns out"),
    "widened.bin": (POINTS.astype("f8").tobytes(), "float64"),
    "float64.bin": ((POINTS.astype("f8") / 3).tobytes(), "float64"),
    "millimetres.bin": ((POINTS * 1000).astype("i4").tobytes(), "integers"),
    "big_endian.bin": (POINTS.astype(">f4").tobytes(), "not such numbers"),
    "points.csv": (b"1.5,2.5,3.5,0.5\n" * 50, "text"),
    "utf16.txt": (("1.5 2.5 3.5 0.5\n" * 50).encode("utf-16"), "text"),
    "scan.bin.gz": (gzip.compress(POINTS.tobytes()), "gzip"),
    "scan.las": (b"LASF" + POINTS.tobytes()[4:], "LAS"),
    "raw.npy": (POINTS.tobytes(), "does not start as a .npy"),
    "transposed.npy": (npy(POINTS.T), r"shape \[4, 840\]"),
    "objects.npy": (npy(np.array([{}])), "pickle"),
    "cut.npy": (npy(POINTS)[:-16], "NumPy file cannot be read"),
    "none.npy": (npy(POINTS[:0]), "no points"),
    "cut.pcd": (pcd(Encoding.BINARY)[:-16], "promises 840 points, but it holds 839"),
    "flat.pcd": (pcd(Encoding.BINARY, POINTS[:, :2], "xy"), "fields x, y and z"),
    "cut.ply": (ply("binary_little_endian")[:-16], "PLY file cannot be read"),
    "cut_ascii.ply": (ply("ascii").rsplit(b"\n", 2)[0], "promises 840 points"),
    "flat.ply": (ply("ascii", points=POINTS[:, :2], fields="xy"), "lack 'z'"),
}


@pytest.mark.parametrize("name", READABLE)
def test_it_reads_the_points_that_were_saved(name, tmp_path):
    data, expected = READABLE[name]
    points = read(tmp_path, name, data)
    assert points.dtype == np.float32
    np.testing.assert_allclose(points, expected, atol=1e-6)


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_gets_its_cause(name, tmp_path):
    data, cause = REFUSED[name]
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, name, data)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypcd4", None)
    with pytest.raises(ValueError, match="pip install pypcd4"):
        read(tmp_path, "scan.pcd", READABLE["binary.pcd"][0])
