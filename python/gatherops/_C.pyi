from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

_Map: TypeAlias = tuple[Tensor, ...]

version: str
compiler: str
cuda_architectures: str

def deform_attn(inputs: tuple[Any, ...], output: Tensor, /) -> None: ...
def deform_attn_backward(
    inputs: tuple[Any, ...],
    grad_output: Tensor,
    gradients: tuple[Tensor | None, ...],
    deterministic: bool,
    /,
) -> None: ...
def fused_deform_attn(inputs: tuple[Any, ...], output: Tensor, /) -> None: ...
def fused_deform_attn_backward(
    inputs: tuple[Any, ...],
    grad_output: Tensor,
    gradients: tuple[Tensor | None, ...],
    deterministic: bool,
    /,
) -> None: ...
def attention(
    inputs: tuple[Any, ...], output: Tensor, lse: Tensor | None, heads_first: bool = False, /
) -> None: ...
def attention_backward(
    inputs: tuple[Any, ...],
    incoming: tuple[Tensor, Tensor | None],
    results: tuple[Tensor | None, Tensor | None],
    gradients: tuple[Tensor | None, ...],
    /,
) -> None: ...
def merge_attention_backward(
    grad_out: Tensor, grad_lse: Tensor, inputs: tuple[Tensor, ...], gradients: tuple[Tensor, ...], /
) -> None: ...
def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    scales: tuple[Any, ...],
    /,
) -> None: ...
def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor, /
) -> None: ...
def rope(
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    backward: bool,
    per_channel: bool,
    /,
) -> None: ...
def apply_rope(
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    backward: bool,
    per_channel: bool,
    /,
) -> None: ...
def rope_table(table: Tensor, base: float, inv_freq: Tensor | None, scale: float, /) -> None: ...
def sparse_kernel_map(
    coords: Tensor,
    spatial_shape: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
    submanifold: bool,
    transposed: bool,
    keep_repeats: bool = False,
    out_coords: Tensor | None = None,
    offsets: Tensor | None = None,
    /,
) -> tuple[Tensor, ...]: ...
def sparse_map_from_pairs(
    in_rows: Tensor,
    out_rows: Tensor,
    taps: Tensor,
    num_in: int,
    num_out: int,
    kernel_size: Sequence[int],
    /,
) -> tuple[Tensor, ...]: ...
def sparse_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    kmap: _Map,
    out_tiles: Tensor | None,
    output: Tensor,
    /,
) -> None: ...
def sparse_tiles(kmap: _Map, kernel_size: Sequence[int], of_outputs: bool, /) -> Tensor | None: ...
def sparse_conv_backward(
    features: Tensor,
    weight: Tensor,
    kmap: _Map,
    in_tiles: Tensor | None,
    grad_output: Tensor,
    gradients: tuple[Tensor | None, ...],
    /,
) -> None: ...
def sparse_pool(features: Tensor, maximum: bool, kmap: _Map, output: Tensor, /) -> None: ...
def sparse_pool_backward(
    max_of: Tensor | None, kmap: _Map, grad_output: Tensor, grad_features: Tensor, /
) -> None: ...
def voxelize(
    points: Tensor,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    max_points: int | None,
    max_voxels: int | None,
    /,
) -> tuple[Tensor, ...]: ...
def all_plain(inputs: tuple[Any, ...], gradients_matter: bool, /) -> bool: ...
def same_bytes(first: Tensor, second: Tensor, /) -> bool: ...
def cuda_refusal(device: int = 0) -> str | None: ...
def available_backends() -> list[str]: ...
def current_backend() -> str: ...
def force_backend(name: str | None) -> None: ...
def kernels(backend: str, with_card: bool, /) -> list[tuple[str, str, str, str, bool, bool]]: ...
def preferred_kernels() -> list[str]: ...
def kernels_named(names: str, source: str, /) -> list[str]: ...
def force_kernels(names: str, /) -> None: ...
def kernels_of(call: Callable[[], object], /) -> tuple[set[str], set[str]]: ...
def conformance_suites() -> list[tuple[str, str, int, bool]]: ...
def probe_sm90() -> list[str]: ...
def run_conformance_case(
    suite: int, index: int, on_gpu: bool, /
) -> list[tuple[str, float, str, set[str]]]: ...
def probe_multiply_add(rounds: int, /) -> float: ...
def probe_read(data: Tensor, /) -> float: ...
