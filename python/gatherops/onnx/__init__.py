"""ONNX export that keeps our operators, for ONNX Runtime and TensorRT."""

import ctypes
import importlib.util
import os
from typing import TYPE_CHECKING, Any, Literal

import torch

from gatherops import _C

if TYPE_CHECKING:
    import onnx

__all__ = ["export", "library_path"]

_NAME = "gatherops.onnx.export"


def library_path() -> str:
    """The library of our operators, for `SessionOptions.register_custom_ops_library`.

    It is our compiled module, but needs neither Python nor torch,
    so you can copy it to wherever ONNX Runtime runs.
    """
    if not hasattr(ctypes.CDLL(_C.__file__), "RegisterCustomOps"):
        raise FileNotFoundError(
            "this build has no such library: build with GATHEROPS_ONNXRUNTIME=ON"
        )
    return _C.__file__


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str] | None = None,
    *,
    target: Literal["onnxruntime", "tensorrt"] = "onnxruntime",
    **torch_options: Any,
) -> "onnx.ModelProto":
    """Export a model as `torch.onnx.export` does, with our operators as nodes of their own.

    Args:
        model: A module. Call `gatherops.patch` first if it is a stock detector.
        args: Its example inputs.
        path: Where to save the graph. Nothing is written if the export fails.
        target: "onnxruntime" gives nodes for the library at `library_path()`. "tensorrt" gives
            the node of TensorRT's own plugin for deformable attention.
        **torch_options: For `torch.onnx.export`, such as `dynamic_shapes` and `input_names`.

    Raises:
        TypeError: For a model that is not a module.
        ValueError: For an unknown target, or an operator that the target does not have.
        ImportError: Without onnxscript, or with a torch older than 2.7.
    """
    if target not in ("onnxruntime", "tensorrt"):
        raise ValueError(f"{_NAME}: target must be 'onnxruntime' or 'tensorrt', got {target!r}")
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{_NAME}: model must be a torch.nn.Module, got {type(model).__name__}")
    if not torch_options.pop("dynamo", True):
        raise ValueError(f"{_NAME}: dynamo must be True, as the older exporter lacks our operators")
    # The exporter of 2.6 fails on batch norm, and fixes the batch size of a detector.
    if torch.__version__ < "2.7" or importlib.util.find_spec("onnxscript") is None:
        raise ImportError(f"{_NAME} needs torch 2.7 or later, and `pip install onnx onnxscript`")
    from gatherops.onnx import _graph

    external_data = torch_options.pop("external_data", None)
    program = _graph.export(model, args, target, {"verbose": False} | torch_options)
    if path is not None:
        program.save(path, external_data=external_data)
    return program.model_proto
