"""gatherops in place of TorchSparse 1.4."""

from gatherops.compat._torchsparse.tensor import PointTensor, SparseTensor, cat

__all__ = ["PointTensor", "SparseTensor", "__version__", "cat"]

__version__ = "1.4.0"
