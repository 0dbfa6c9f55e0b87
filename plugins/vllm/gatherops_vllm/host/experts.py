"""A mixture of experts, on torch's matrix products."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from gatherops_vllm.host.operators import operator


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: activation(x[:, : x.shape[1] // 2]) * x[:, x.shape[1] // 2 :]


def _clamped_swiglu(x: Tensor) -> Tensor:
    """As in gpt-oss, where the gate's and the value's channels alternate."""
    gate, value = x[:, 0::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (value + 1)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(lambda x: functional.gelu(x, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda x: x.relu().square(),
}


@operator
def prepack_moe_weight(weight: Tensor, packed: Tensor, isa: str) -> None:
    packed.copy_(weight)


@operator
def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    experts: Tensor,
    weighted: bool,
    activation: str,
    isa: str,
) -> None:
    total = torch.zeros(out.shape, dtype=torch.float32)
    for expert in experts.unique().tolist():
        tokens, ranks = (experts == expert).nonzero(as_tuple=True)
        biases = [None if bias is None else bias[expert] for bias in (up_bias, down_bias)]
        hidden = _ACTIVATIONS[activation](functional.linear(x[tokens], up[expert], biases[0]))
        y = functional.linear(hidden, down[expert], biases[1]).float()
        total.index_add_(0, tokens, y if weighted else y * weights[tokens, ranks, None])
    out.copy_(total)
