"""Reads LiDAR scans. A file's contents say what it is; a wrong guess would still give numbers."""

import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

FORMATS = "a KITTI or nuScenes .bin, a .npy, a .pcd or a .ply"
_INTENSITY_NAMES = ("intensity", "scalar_intensity", "reflectance", "reflectivity", "i")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as .npz and .pt files are",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"LASF": "a LAS or LAZ file",
    b"ASTM-E57": "an E57 file",
    b"#ROSBAG": "a ROS bag",
    b"\x89PNG": "a picture",
    b"\x89HDF": "an HDF5 file",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"version https://git-lfs": "a Git LFS pointer in place of the data",
}
_WIDEST_ROW = 32


def read(path: Path, columns: int | None) -> Array:
    """`[N, 4]` float32: x, y, z and the intensity, which is 0 if the file has none."""
    data = path.read_bytes()
    if not data:
        raise ValueError("the file is empty")
    for start, kind in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise ValueError(f"the file is {kind}; a scan must be {FORMATS}")
    text, has_header = data.removeprefix(b"\xef\xbb\xbf"), True
    if data.startswith(b"\x93NUMPY"):
        points = _parsed("NumPy", _npy, data)
    elif re.match(rb"ply\s", text):
        points = _parsed("PLY", _ply, text)
    elif re.match(rb"(#.*\n|\s)*(VERSION|FIELDS)\s", text[:4096]):
        points = _parsed("PCD", _pcd, text)
    elif path.suffix.lower() in (".npy", ".ply", ".pcd"):
        raise ValueError(f"the file does not start as a {path.suffix} file does")
    else:
        points, has_header = _records(data, columns), False
    if has_header and columns is not None:
        raise ValueError("the file has a header that gives its columns, so leave --columns out")
    if not len(points):
        raise ValueError("the file holds no points")
    missing = max(4 - points.shape[1], 0)
    return np.ascontiguousarray(np.pad(points[:, :4], ((0, 0), (0, missing))), dtype=np.float32)


def _parsed(kind: str, parse: Callable[[io.BytesIO], Array], data: bytes) -> Array:
    try:
        return parse(io.BytesIO(data))
    except ImportError as error:
        raise ValueError(f"reading a {kind} file needs `pip install {error.name}`") from None
    except Exception as error:  # The libraries raise whatever a damaged file leads to.
        raise ValueError(f"the {kind} file cannot be read: {error}") from error


def _from_fields(fields: Any, count: int) -> Array:
    names = fields.keys() if isinstance(fields, Mapping) else fields.dtype.names
    known = {name.lower(): name for name in names}
    if not known.keys() >= {"x", "y", "z"}:
        raise ValueError(f"it must have the fields x, y and z, got {list(names)}")
    wanted = ["x", "y", "z", *[name for name in _INTENSITY_NAMES if name in known][:1]]
    points = np.stack([np.ravel(fields[known[name]]).astype(np.float32) for name in wanted], 1)
    if len(points) != count:
        raise ValueError(f"its header promises {count} points, but it holds {len(points)}")
    return points


def _npy(file: io.BytesIO) -> Array:
    array: Array = np.load(file, allow_pickle=False)
    if array.dtype.names:
        return _from_fields(array, array.size)
    if array.ndim != 2 or not 3 <= array.shape[1] <= _WIDEST_ROW or array.dtype.kind not in "fiu":
        raise ValueError(
            "it must hold a row of numbers (x, y, z, ...) for each point, "
            f"got {array.dtype} of shape {list(array.shape)}"
        )
    return array


def _ply(file: io.BytesIO) -> Array:
    from trimesh.exchange.ply import load_ply

    try:
        elements = load_ply(file, skip_materials=True).get("metadata", {}).get("_ply_raw")
    except KeyError as error:
        raise ValueError(f"its vertices lack {error}, or it is cut short") from error
    if not elements:
        return np.empty((0, 3))
    return _from_fields(elements["vertex"]["data"], elements["vertex"]["length"])


def _pcd(file: io.BytesIO) -> Array:
    from pypcd4 import PointCloud

    # pypcd4 takes only version 0.7, to which the older ones add nothing, and single spaces.
    data = re.sub(rb"(?m)^VERSION\s+0?\.[56]\b", b"VERSION 0.7", file.read(), count=1)
    if rows := re.search(rb"(?m)^DATA\s+ascii\s*\n", data):
        lines = (b" ".join(line.split()) for line in data[rows.end() :].splitlines())
        data = data[: rows.end()] + b"\n".join(lines)
    cloud = PointCloud.from_fileobj(io.BytesIO(data))
    return _from_fields(cloud.pc_data, cloud.metadata.points)


def _records(data: bytes, columns: int | None) -> Array:
    """Bare float32 records. The same bytes are valid for several lengths of record."""
    rule = "a scan without a header must hold records of float32"
    if len(data) >= 16 and re.fullmatch(rb"[\t\r\n -~]*", data[3:4096].replace(b"\0", b"")):
        raise ValueError(f"the file holds text; a scan must be {FORMATS}")
    if len(data) % 4:
        raise ValueError(f"{rule}, got {len(data)} bytes")
    numbers = np.frombuffer(data, "<f4")
    with np.errstate(invalid="ignore"):
        sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    if not len(sizes) or np.mean((sizes < 1e-20) | (sizes > 1e8)) > 0.02 or _is_widened(numbers):
        raise ValueError(f"{rule}, but its bytes are not such numbers; is it float64 or integers?")
    if columns is None:
        raise ValueError(
            "the file has no header, so give the numbers for each point with --columns: "
            "4 for KITTI, and 5 for nuScenes"
        )
    if not 3 <= columns <= _WIDEST_ROW:
        raise ValueError(f"--columns must be from 3 to {_WIDEST_ROW}, got {columns}")
    if len(numbers) % columns:
        raise ValueError(f"its {len(data)} bytes end inside a record of {columns} float32")
    return numbers.reshape(-1, columns)


def _is_widened(numbers: Array) -> bool:
    """A float32 that was saved as float64 leaves 29 bits of zeros in every other word."""
    return len(numbers) % 2 == 0 and not np.any(numbers.view("<u4")[::2] << 3)
