"""Sparse convolution: the function, and the torch ops behind it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gatherops import _C
from gatherops._ops.sparse import tiles
from gatherops._ops.sparse.kernel_map import MAX_AXES, KernelMap, map_tensors
from gatherops._ops.sparse.map_ops import MAP_SCHEMA, MapTensors
from gatherops._torch import checks
from gatherops._torch.op import Op
from gatherops._torch.tensors import by_name, new_gradients, only_wanted, wanted_among

_NAME = "sparse.conv"
_DIFFERENTIABLE = "features", "weight", "bias"


class ConvArgs(NamedTuple):
    features: Tensor
    weight: Tensor
    bias: Tensor | None
    kmap: MapTensors


class FusedArgs(NamedTuple):
    features: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    relu: bool
    kmap: MapTensors


class BackwardArgs(NamedTuple):
    grad_output: Tensor
    wanted: Sequence[bool]
    features: Tensor
    weight: Tensor
    kmap: MapTensors


_Forward = TypeVar("_Forward", ConvArgs, FusedArgs)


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
    optional = checks.present(bias=bias, residual=residual)
    checks.require_tensors(_NAME, features=features, weight=weight, **optional)
    if activation is not None and not (isinstance(activation, str) and activation == "relu"):
        raise ValueError(f"{_NAME}: activation must be None or 'relu', got {activation!r}")
    tensors = map_tensors(_NAME, kmap)
    if weight.shape[:-2] != kmap.kernel_size:
        raise ValueError(
            f"{_NAME}: weight must have shape [*kernel_size, Cin, Cout] with the map's kernel size "
            f"{list(kmap.kernel_size)}, got {list(weight.shape)}"
        )
    _check_groups(features, weight, groups)
    if tiles.are_of_use(features, weight) and tensors.tap_starts.is_cuda:
        for_backward = features.requires_grad and torch.is_grad_enabled()
        tiles.prepare(tensors, kmap.kernel_size, for_backward)
    weight = _within_rank(weight)
    if residual is None and activation is None:
        return _forward_op(ConvArgs(features, weight, bias, tensors))
    relu = activation is not None
    return _fused_op(FusedArgs(features, weight, bias, residual, relu, tensors))


def _within_rank(weight: Tensor) -> Tensor:
    """Our kernels take tensors of eight axes, so with seven spatial ones the first two are one."""
    return weight.flatten(0, 1) if weight.dim() == MAX_AXES + 2 else weight


def _check_groups(features: Tensor, weight: Tensor, groups: int) -> None:
    """The ops tell the groups from the shapes, so a wrong weight could pass for a grouped one."""
    if type(groups) is not int:
        (groups,) = checks.int_list(_NAME, "groups", [groups])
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


def _new_output(args: ConvArgs | FusedArgs) -> Tensor:
    return args.features.new_empty((args.kmap.out_order.shape[0], args.weight.shape[-1]))


def _forward(args: ConvArgs | FusedArgs) -> Tensor:
    output, kmap = _new_output(args), args.kmap
    residual, relu = (args.residual, args.relu) if isinstance(args, FusedArgs) else (None, False)
    known = tiles.known(kmap, 1)
    _C.sparse_conv(args.features, args.weight, args.bias, residual, relu, kmap, known, output)
    return output


def _new_gradients(args: BackwardArgs) -> tuple[Tensor, ...]:
    like_bias = args.features.new_empty(args.weight.shape[-1:])
    return new_gradients([args.features, args.weight, like_bias], args.wanted)


def _backward(args: BackwardArgs) -> tuple[Tensor, ...]:
    gradients, known = _new_gradients(args), tiles.known(args.kmap, 0)
    results = only_wanted(gradients, args.wanted)
    _C.sparse_conv_backward(args.features, args.weight, args.kmap, known, args.grad_output, results)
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
    gradients = _backward_op(BackwardArgs(grad_output, wanted, features, weight, tensors))
    return only_wanted(gradients, wanted)


def _differentiate(
    args: ConvArgs | FusedArgs, needs: Collection[str], rectified: Sequence[Tensor], grad: Tensor
) -> dict[str, Tensor | None]:
    if rectified:
        grad = torch.ops.aten.threshold_backward(grad, rectified[0], 0)
    wanted = wanted_among(_DIFFERENTIABLE, needs)
    gradients = _backward_op(BackwardArgs(grad, wanted, args.features, args.weight, args.kmap))
    return {**by_name(_DIFFERENTIABLE, gradients), "residual": grad}


def _differentiate_backward(
    args: BackwardArgs, needs: Collection[str], _: Any, *incoming: Tensor
) -> dict[str, Tensor | None]:
    """Each gradient is linear in `grad_output`, and in the other one of features and weight."""
    of_features, of_weight, of_bias = only_wanted(incoming, args.wanted)
    terms: list[Tensor] = []
    gradients: dict[str, Tensor | None] = {}
    if of_features is not None and "grad_output" in needs:
        terms.append(_forward_op(ConvArgs(of_features, args.weight, None, args.kmap)))
    if of_features is not None and "weight" in needs:
        again = args._replace(wanted=(False, True, False), features=of_features)
        gradients["weight"] = _backward_op(again)[1]
    if of_weight is not None and "grad_output" in needs:
        terms.append(_forward_op(ConvArgs(args.features, of_weight, None, args.kmap)))
    if of_weight is not None and "features" in needs:
        again = args._replace(wanted=(True, False, False), weight=of_weight)
        gradients["features"] = _backward_op(again)[0]
    if of_bias is not None and "grad_output" in needs:
        terms.append(of_bias.expand_as(args.grad_output))
    return {**gradients, "grad_output": sum(terms[1:], terms[0]) if terms else None}


def _autocast(args: _Forward) -> _Forward:
    narrow = torch.get_autocast_dtype(args.features.device.type)
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    cast: list[Any] = [
        x.to(narrow) if isinstance(x, Tensor) and x.dtype in eligible else x for x in args
    ]
    return type(args)(*cast)


def _flops(args: ConvArgs | FusedArgs | BackwardArgs) -> Any:
    passes = sum(args.wanted[:2]) if isinstance(args, BackwardArgs) else 1
    return passes * 2 * args.kmap.out_own.shape[0] * args.weight.shape[-2] * args.weight.shape[-1]


_forward_op: Op[ConvArgs, Tensor] = Op(
    f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {MAP_SCHEMA}) -> Tensor",
    ConvArgs,
    _new_output,
    kernel=_forward,
    flops=_flops,
    autocast=_autocast,
)
_forward_op.define_gradient(_differentiate, drops=lambda *_: ["bias"])
_fused_op: Op[FusedArgs, Tensor] = Op(
    "sparse_conv_fused(Tensor features, Tensor weight, Tensor? bias, Tensor? residual, bool relu, "
    f"{MAP_SCHEMA}) -> Tensor",
    FusedArgs,
    _new_output,
    kernel=_forward,
    flops=_flops,
    autocast=_autocast,
)
_fused_op.define_gradient(
    _differentiate,
    drops=lambda *_: ["bias", "residual"],
    keeps=lambda args, output: [output] if args.relu else [],
)
_backward_op = Op(
    "sparse_conv_backward(Tensor grad_output, bool[3] wanted, Tensor features, Tensor weight, "
    f"{MAP_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    BackwardArgs,
    _new_gradients,
    kernel=_backward,
    flops=_flops,
)
_backward_op.define_gradient(_differentiate_backward)
