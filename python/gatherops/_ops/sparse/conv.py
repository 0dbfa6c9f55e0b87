"""Sparse convolution: the function, and the torch ops behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import _C
from gatherops._ops.sparse import tiles
from gatherops._ops.sparse.kernel_map import MAP_SCHEMA, OUT_ORDER, KernelMap, map_tensors
from gatherops._torch import library

_NAME = "sparse.conv"


def conv(
    features: Tensor,
    weight: Tensor,
    kmap: KernelMap,
    bias: Tensor | None = None,
    *,
    groups: int = 1,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """For each pair of the map, add `features[in_row] @ weight[tap]` to `out_row`.

    The result is that of a dense convolution, read at the map's output sites. Differentiable any
    number of times in every tensor. Autocast narrows them all, as it does for `conv3d`.

    Args:
        features: `[N, Cin]`.
        weight: `[*kernel_size, Cin / groups, Cout]`, with any strides, so another layout is a
            `permute`.
        kmap: From `kernel_map` or `KernelMap.from_pairs`.
        bias: `[Cout]`.
        groups: As in `torch.nn.Conv3d`. With one for each channel, the convolution is depthwise.
        residual: `[kmap.num_out, Cout]`.
        activation: None or "relu". The result is `activation(sum + bias + residual)`, in one pass.

    Returns:
        `[kmap.num_out, Cout]`.

    Raises:
        TypeError: For a wrong type or dtype.
        ValueError: For any other bad argument.
    """
    optional = library.present(bias=bias, residual=residual)
    library.require_tensors(_NAME, features=features, weight=weight, **optional)
    if activation is not None and not (isinstance(activation, str) and activation == "relu"):
        raise ValueError(f"{_NAME}: activation must be None or 'relu', got {activation!r}")
    tensors = map_tensors(_NAME, kmap)
    if weight.shape[:-2] != kmap.kernel_size:
        raise ValueError(
            f"{_NAME}: weight must have shape [*kernel_size, Cin, Cout] with the map's kernel size "
            f"{list(kmap.kernel_size)}, got {list(weight.shape)}"
        )
    _check_groups(features, weight, groups)
    if tiles.are_of_use(features, weight) and tensors[0].is_cuda:
        for_backward = features.requires_grad and torch.is_grad_enabled()
        tiles.prepare(tensors, kmap.kernel_size, for_backward)
    if residual is None and activation is None:
        return library.call(_forward_op, features, weight, bias, *tensors)  # type: ignore[no-any-return]
    relu = activation is not None
    return library.call(_fused_op, features, weight, bias, residual, relu, *tensors)  # type: ignore[no-any-return]


def _check_groups(features: Tensor, weight: Tensor, groups: int) -> None:
    """The ops tell the groups from the shapes, so a wrong weight could pass for a grouped one."""
    if type(groups) is not int:
        (groups,) = library.int_list(_NAME, "groups", [groups])
    if features.dim() != 2:
        return
    inputs, outputs = features.shape[1], weight.shape[-1]
    if weight.shape[-2] != (
        inputs if groups == 1 else inputs_of_group(_NAME, inputs, outputs, groups)
    ):
        axes = f"[*kernel_size, Cin{'' if groups == 1 else ' / groups'}, Cout]"
        shape = [*weight.shape[:-2], inputs // groups, outputs]
        raise ValueError(
            f"{_NAME}: weight must have shape {axes} = {shape}, got {list(weight.shape)}"
        )


def inputs_of_group(layer: str, in_channels: int, out_channels: int, groups: int) -> int:
    """The size of a weight's axis of input channels."""
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"{layer}: groups must be positive and divide Cin and Cout, {in_channels} and "
            f"{out_channels}, got {groups}"
        )
    return in_channels // groups


def reset_uniform(fan_in: int, *parameters: Tensor | None) -> None:
    """Draw a layer's weight and bias as `torch.nn.Conv3d` does."""
    bound = max(fan_in, 1) ** -0.5
    for parameter in parameters:
        if parameter is not None:
            torch.nn.init.uniform_(parameter, -bound, bound)


def _new_output(features: Tensor, weight: Tensor, kmap: Sequence[Tensor]) -> Tensor:
    return features.new_empty((kmap[OUT_ORDER].shape[0], weight.shape[-1]))


def _forward(features: Tensor, weight: Tensor, bias: Tensor | None, *kmap: Tensor) -> Tensor:
    return _fused(features, weight, bias, None, False, *kmap)


def _fused(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    *kmap: Tensor,
) -> Tensor:
    output = _new_output(features, weight, kmap)
    _C.sparse_conv(features, weight, bias, residual, relu, kmap, tiles.known(kmap, 1), output)
    return output


def _fused_fake(*inputs: Any) -> Tensor:
    library.require_one_device(_fused_op, inputs)
    return _new_output(inputs[0], inputs[1], inputs[5:])


def _forward_fake(features: Tensor, weight: Tensor, bias: Tensor | None, *kmap: Tensor) -> Tensor:
    library.require_one_device(_forward_op, (features, weight, bias, *kmap))
    return _new_output(features, weight, kmap)


def _new_gradients(
    _: Tensor, wanted: Sequence[bool], features: Tensor, weight: Tensor, *__: Tensor
) -> tuple[Tensor, ...]:
    """A gradient that is not wanted is empty: an op cannot return None."""
    shapes = (features.shape, weight.shape, weight.shape[-1:])
    return tuple(
        features.new_empty(shape if needed else 0)
        for shape, needed in zip(shapes, wanted, strict=True)
    )


def _backward(
    grad_output: Tensor, wanted: Sequence[bool], features: Tensor, weight: Tensor, *kmap: Tensor
) -> tuple[Tensor, ...]:
    gradients = _new_gradients(grad_output, wanted, features, weight)
    results = library.only_wanted(gradients, wanted)
    _C.sparse_conv_backward(features, weight, kmap, tiles.known(kmap, 0), grad_output, results)
    return gradients


def conv_gradients(
    grad_output: Tensor,
    wanted: Sequence[bool],
    features: Tensor,
    weight: Tensor,
    kmap: KernelMap,
    groups: int = 1,
) -> tuple[Tensor | None, ...]:
    """The gradients of the features, weight and bias, without autograd; None where not wanted."""
    tensors = map_tensors(_NAME, kmap)
    _check_groups(features, weight, groups)
    if tiles.are_of_use(features, weight):
        tiles.prepare(tensors, kmap.kernel_size, wanted[0])
    gradients = _backward_op(grad_output, wanted, features, weight, *tensors)
    return library.only_wanted(gradients, wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, _, *kmap = inputs
    ctx.save_for_backward(features, weight, *kmap)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    gradients = _backward_op(grad_output, wanted, *ctx.saved_tensors)
    return library.only_wanted(gradients, wanted)


def _save_fused(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, _, _, relu, *kmap = inputs
    ctx.save_for_backward(output if relu else None, features, weight, *kmap)


def _differentiate_fused(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    rectified, *saved = ctx.saved_tensors
    if rectified is not None:
        grad_output = torch.ops.aten.threshold_backward(grad_output, rectified, 0)
    wanted = ctx.needs_input_grad[:3]
    gradients = library.only_wanted(_backward_op(grad_output, wanted, *saved), wanted)
    return *gradients, grad_output if ctx.needs_input_grad[3] else None


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    grad_output, ctx.wanted, *others = inputs
    ctx.save_for_backward(grad_output, *others)


def _differentiate_backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
    """Each gradient is linear in `grad_output`, and in the other one of features and weight."""
    grad_output, features, weight, *kmap = ctx.saved_tensors
    of_features, of_weight, of_bias = library.only_wanted(incoming, ctx.wanted)
    for_output, _, for_features, for_weight = ctx.needs_input_grad[:4]
    terms, grad_features, grad_weight = [], None, None
    if of_features is not None and for_output:
        terms.append(_forward_op(of_features, weight, None, *kmap))
    if of_features is not None and for_weight:
        grad_weight = _backward_op(grad_output, (False, True, False), of_features, weight, *kmap)[1]
    if of_weight is not None and for_output:
        terms.append(_forward_op(features, of_weight, None, *kmap))
    if of_weight is not None and for_features:
        wanted = True, False, False
        grad_features = _backward_op(grad_output, wanted, features, of_weight, *kmap)[0]
    if of_bias is not None and for_output:
        terms.append(of_bias.expand_as(grad_output))
    return sum(terms[1:], terms[0]) if terms else None, None, grad_features, grad_weight


def _autocast(*inputs: Any) -> tuple[Any, ...]:
    narrow = torch.get_autocast_dtype(inputs[0].device.type)
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(
        t.to(narrow) if isinstance(t, Tensor) and t.dtype in eligible else t for t in inputs
    )


_forward_op = library.define(
    f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {MAP_SCHEMA}) -> Tensor",
    _forward,
    _forward_fake,
)
_fused_op = library.define(
    "sparse_conv_fused(Tensor features, Tensor weight, Tensor? bias, Tensor? residual, bool relu, "
    f"{MAP_SCHEMA}) -> Tensor",
    _fused,
    _fused_fake,
)
_backward_op = library.define(
    "sparse_conv_backward(Tensor grad_output, bool[3] wanted, Tensor features, Tensor weight, "
    f"{MAP_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
)
library.define_gradient(_forward_op, _differentiate, _save)
library.define_autocast(_forward_op, _autocast)
library.define_gradient(_fused_op, _differentiate_fused, _save_fused)
library.define_autocast(_fused_op, _autocast)
library.define_gradient(_backward_op, _differentiate_backward, _save_backward)
