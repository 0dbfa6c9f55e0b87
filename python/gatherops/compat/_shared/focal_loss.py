"""The sigmoid focal loss, with integer targets."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from gatherops._torch import checks

_NAME = "sigmoid_focal_loss"


def focal_loss(
    logits: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float
) -> Tensor:
    """`[N, C]`. A target that is no class is background. An empty weight is none."""
    checks.require_tensors(_NAME, input=logits, target=target)
    checks.require_indices(_NAME, target=target)
    if logits.dim() != 2 or target.shape != logits.shape[:1]:
        raise ValueError(
            f"{_NAME}: input and target must have shapes [N, C] and [N], "
            f"got {list(logits.shape)} and {list(target.shape)}"
        )
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    is_class = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    # The logit of being right. In logarithms, neither tail overflows, nor does its gradient.
    right = torch.where(is_class, wide, -wide)
    loss = -(gamma * logsigmoid(-right)).exp() * logsigmoid(right)
    loss = torch.where(is_class, alpha * loss, (1 - alpha) * loss)
    if weight is not None and weight.numel():
        if ((target < 0) | (target >= len(weight))).any():
            raise ValueError(
                f"{_NAME}: with a weight, every target must be below its length, {len(weight)}, "
                "and not negative"
            )
        loss = loss * weight[target, None]
    return loss.to(logits.dtype)
