"""What `mmcv.utils.collect_env` asks of `mmcv._ext`."""

from gatherops import _C

__all__ = ["get_compiler_version", "get_compiling_cuda_version"]


def get_compiler_version() -> str:
    """Names us, so that a log shows who stood in."""
    return f"gatherops {_C.version}"


get_compiling_cuda_version = get_compiler_version
