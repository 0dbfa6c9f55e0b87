"""gatherops in place of `spconv.pytorch.ops`, of which models use the sizes of grids."""

from collections.abc import Sequence

from gatherops.compat._spconv import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]
SERVES_ANY_NAME = True


def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """A kernel of -1 covers its whole axis."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [1 if k == -1 else (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    """As in spconv, the dilation has no part in it."""
    if min(kernel_size) < 0:
        raise ValueError(
            f"get_deconv_output_size: kernel_size must not be negative, got {list(kernel_size)}"
        )
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]
