"""gatherops in place of `MinkowskiEngine.modules.senet_block`."""

from typing import Any

from torch import nn

from gatherops.compat._minkowski.rowwise import NONLINEARITIES, MinkowskiLinear
from gatherops.compat._minkowski.samples import (
    MinkowskiBroadcastMultiplication,
    MinkowskiGlobalPooling,
)

__all__ = ["SELayer"]
# Its two residual blocks cannot be constructed in MinkowskiEngine 0.5 either.
SERVES_ANY_NAME = True


class SELayer(nn.Module):
    """Squeeze and excitation: scales each channel by a function of its sample's means."""

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        squeezed = channel // reduction
        self.fc = nn.Sequential(
            MinkowskiLinear(channel, squeezed),
            NONLINEARITIES["MinkowskiReLU"](inplace=True),
            MinkowskiLinear(squeezed, channel),
            NONLINEARITIES["MinkowskiSigmoid"](),
        )
        self.pooling = MinkowskiGlobalPooling()
        self.broadcast_mul = MinkowskiBroadcastMultiplication()

    def forward(self, x: Any) -> Any:
        """Apply the layer."""
        return self.broadcast_mul(x, self.fc(self.pooling(x)))
