"""The sigmoid focal loss of `mmcv._ext`."""

import torch
from torch import Tensor

from gatherops.compat._shared.buffers import fill
from gatherops.compat._shared.focal_loss import focal_loss
from gatherops.compat._shared.gradients import gradients_of

__all__ = ["sigmoid_focal_loss_backward", "sigmoid_focal_loss_forward"]


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """The loss of each logit."""
    fill((output, focal_loss(input.detach(), target, weight, gamma, alpha)))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Its derivative, which mmcv's Python scales."""
    (slopes,) = gradients_of(
        lambda x: focal_loss(x, target, weight, gamma, alpha), [input], torch.ones_like(input)
    )
    fill((grad_input, slopes))
