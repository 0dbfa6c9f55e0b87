"""`flash_attn.flash_attn_interface`, with the private names that other libraries import."""

from typing import Any

from torch import Tensor

from gatherops.compat import _flash_attn
from gatherops.compat._flash_attn import *  # noqa: F403
from gatherops.compat._flash_attn import extension as flash_attn_gpu

__all__ = [
    "USE_TRITON_ROCM",
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_gpu",
]
__all__ += _flash_attn.__all__

USE_TRITON_ROCM = False


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share a maximum in the weights of `return_attn_probs`: here, all."""
    return 2**30


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    rules = causal, window_size_left, window_size_right, softcap
    return flash_attn_gpu.fwd(
        q, k, v, None, alibi_slopes, dropout_p, softmax_scale, *rules, return_softmax, None
    )


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None, zero_tensors: bool = False, num_splits: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    tables = cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes
    numbers = max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors
    rules = causal, window_size_left, window_size_right, softcap
    return flash_attn_gpu.varlen_fwd(q, k, v, None, *tables, *numbers, *rules, return_softmax, None)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float,
    causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    alibi_slopes: Tensor | None, deterministic: bool, rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes
    rules = causal, window_size_left, window_size_right, softcap, deterministic
    return flash_attn_gpu.bwd(*tensors, dropout_p, softmax_scale, *rules, None, rng_state)[3]


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int, dropout_p: float,
    softmax_scale: float, causal: bool, window_size_left: int, window_size_right: int,
    softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes
    numbers = max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors
    rules = causal, window_size_left, window_size_right, softcap, deterministic
    return flash_attn_gpu.varlen_bwd(*tensors, *numbers, *rules, None, rng_state)[3]


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
