"""gatherops in place of `MinkowskiEngine.modules.resnet_block`."""

from typing import Any, ClassVar

from torch import nn

from gatherops.compat._minkowski.rowwise import NONLINEARITIES, MinkowskiBatchNorm
from gatherops.compat._minkowski.tensors import SparseTensor
from gatherops.compat._minkowski.windowed import MinkowskiConvolution

__all__ = ["BasicBlock", "Bottleneck"]


class _Residual(nn.Module):
    """Its children are `conv1`, `norm1` and so on, `relu` and `downsample`."""

    expansion: ClassVar[int]
    _kernel_sizes: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        sizes = self._kernel_sizes
        widths = [inplanes, *[planes] * (len(sizes) - 1), planes * self._widening]
        for i, size in enumerate(sizes):
            step = stride if i == sizes.index(3) else 1
            conv = MinkowskiConvolution(
                widths[i], widths[i + 1], size, step, dilation, dimension=dimension
            )
            self.add_module(f"conv{i + 1}", conv)
            self.add_module(f"norm{i + 1}", MinkowskiBatchNorm(widths[i + 1], momentum=bn_momentum))
        self.relu = NONLINEARITIES["MinkowskiReLU"](inplace=True)
        self.downsample = downsample

    @property
    def _widening(self) -> int:
        return self.expansion if self._kernel_sizes[-1] == 1 else 1

    def forward(self, x: SparseTensor) -> Any:
        """Apply the block."""
        y = x
        for i in range(1, len(self._kernel_sizes) + 1):
            y = getattr(self, f"norm{i}")(getattr(self, f"conv{i}")(self.relu(y) if i > 1 else y))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


class BasicBlock(_Residual):
    """Two convolutions of size 3, beside a shortcut."""

    expansion = 1
    _kernel_sizes = (3, 3)


class Bottleneck(_Residual):
    """Convolutions of sizes 1, 3 and 1, beside a shortcut."""

    expansion = 4
    _kernel_sizes = (1, 3, 1)
