"""gatherops in place of TorchSparse 2.1."""

from typing import Any

from gatherops.compat._torchsparse.tensor import PointTensor, cat
from gatherops.compat._torchsparse2.tensor import SparseTensor, generative_add

__all__ = ["PointTensor", "SparseTensor", "__version__", "cat", "generative_add", "tune"]

__version__ = "2.1.0"


def tune(model: Any, data_loader: Any, *_: Any, **__: Any) -> None:
    """It chooses among TorchSparse's kernels, so there is nothing for it to do."""
