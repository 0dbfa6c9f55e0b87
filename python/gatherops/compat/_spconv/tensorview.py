"""As much of `cumm.tensorview` as the voxel generator needs."""

from typing import Any

__all__ = ["Tensor", "from_numpy"]


class Tensor:
    """Holds a NumPy array."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        """The array's shape."""
        return list(self._array.shape)

    def numpy(self) -> Any:
        """A copy of the array."""
        return self._array.copy()

    def cpu(self) -> "Tensor":
        """Itself: the array stays on the host."""
        return self

    cuda = cpu

    def numpy_view(self) -> Any:
        """The array itself."""
        return self._array


def from_numpy(arr: Any) -> Tensor:
    """Wrap an array without copying it."""
    return Tensor(arr)
