"""Gives a deformable layer of transformers to `fused_deform_attn`, where its arithmetic matches.

Pickles of patched models refer to `layer_recipe` by name.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gatherops import _deform_attn_formula as formulas
from gatherops import _fused_deform_attn as fused
from gatherops._deform_attn import level_inputs
from gatherops._integrations import deform_layer_source, rewire, transformers_deform_attn
from gatherops._integrations.deform_layer_source import Arithmetic
from gatherops._integrations.fallback import runs_on

# The reference points' last size, and whether each level has its own.
_Form = tuple[int, bool]
_POINT_SCALES = ("n_points_scale", "num_points_scale")


def _counts(layer: Any) -> list[int] | None:
    """Each level's points, for a layer that keeps them on one axis."""
    return getattr(layer, "n_points_list", None) or getattr(layer, "num_points_list", None)


def _box_scale(layer: Any) -> float:
    return float(getattr(layer, "offset_scale", 0.5))


def _matches(arithmetic: Arithmetic, form: _Form, flat: bool) -> bool:
    """Whether the layer's statements give our locations and weights, on a small example."""
    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=random, dtype=torch.float64, device="cpu")

    shapes, counts = [(5, 7), (2, 3)], [3, 6] if flat else [3, 3]
    layer = SimpleNamespace(n_heads=4, n_levels=2)
    if flat:
        scales = torch.tensor(
            [1 / n for n in counts for _ in range(n)], dtype=torch.float64, device="cpu"
        )
        vars(layer).update(dict.fromkeys(_POINT_SCALES, scales), offset_scale=0.7)
    else:
        layer.n_points = 3
    points = [sum(counts)] if flat else [2, 3]
    references, offsets = draw(2, 5, 2 if form[1] else 1, form[0]), draw(2, 5, 4, *points, 2)
    logits = draw(2, 5, 4, sum(counts))
    try:
        found = arithmetic.evaluate(
            **{"self": layer, "batch_size": 2, "num_queries": 5, "hidden_states": logits},
            **{"reference_points": references, "sampling_offsets": offsets},
            **{"attention_weights": logits, "spatial_shapes_list": shapes},
            spatial_shapes=torch.tensor(shapes, device="cpu"),
        )
    except (AttributeError, IndexError, NameError, RuntimeError, TypeError, ValueError):
        return False
    sides = torch.tensor(shapes, device="cpu")
    locations = formulas.locations_of(
        references, offsets.flatten(3, -2), sides, counts, _box_scale(layer)
    )
    ours = locations.view_as(offsets), logits.softmax(-1).view(offsets.shape[:-1])
    return all(
        a.shape == b.shape and torch.allclose(a, b) for a, b in zip(found, ours, strict=True)
    )


@functools.cache
def _served_forms(forward: Any) -> tuple[tuple[int, bool, bool], ...]:
    """Each form of the reference points that matches, and whether the points are on one axis."""
    if (arithmetic := deform_layer_source.find(forward)) is None:
        return ()
    forms = itertools.product((2, 4), (False, True), (False, True))
    # The probe also takes branches that a model never does.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tuple(form for form in forms if _matches(arithmetic, form[:2], form[2]))


def layer_recipe(stock: type[nn.Module]) -> Callable[..., Any]:
    """The layer's own `forward`, with a shortcut around its location arithmetic."""
    arithmetic, forms = deform_layer_source.find(stock.forward), _served_forms(stock.forward)
    if arithmetic is None or not forms:  # A pickle from another version of transformers.
        return stock.forward
    samples_plainly = transformers_deform_attn.plain_sampling_test(stock, arithmetic.callee)

    def sample(
        layer: Any, value: Tensor, shapes: Any, references: Tensor, offsets: Tensor, logits: Tensor
    ) -> Tensor | None:
        flat = offsets.dim() == 5
        if (
            references.dim() != 4
            or references.shape[:2] != offsets.shape[:2]
            or references.shape[2] not in (1, len(shapes))
            or (references.shape[3], references.shape[2] != 1, flat) not in forms
            or len(shapes) != layer.n_levels
            # It would gain nothing, and show that a layer keeps its scales in float32.
            or torch.float64 in (value.dtype, references.dtype)
            or not samples_plainly(layer)
            or not runs_on(value, ("onnxruntime",))
        ):
            return None
        levels = level_inputs("patch", shapes, None, _counts(layer) if flat else None)
        points = references, offsets, logits.view(offsets.shape[:-1])
        settings = *levels, _box_scale(layer)
        return transformers_deform_attn.call_twice_differentiably(
            (fused.forward_op, fused.backward_op),
            lambda *tensors: formulas.fused_formula(*tensors, *settings),
            (value, *points),
            settings,
        )

    return arithmetic.with_shortcut(sample)


def _has_usual_scales(layer: nn.Module) -> bool:
    """A buffer that holds one over each point's count, which a checkpoint could have changed."""
    usual = torch.tensor([1 / n for n in _counts(layer) or () for _ in range(n)], device="cpu")
    return all(
        not scales.is_meta and torch.equal(scales.cpu(), usual.to(scales.dtype))
        for name, scales in layer.named_buffers(recurse=False)
        if name in _POINT_SCALES
    )


def switch(module: nn.Module) -> rewire.Undo | None:
    """Switch a layer's sampling, and its arithmetic too where that matches."""
    layer = type(module)
    is_stock = layer.__module__.startswith("transformers.") and "forward" not in vars(module)
    if not (
        is_stock
        and hasattr(module, "sampling_offsets")
        and _served_forms(layer.forward)
        and _has_usual_scales(module)
    ):
        return transformers_deform_attn.switch(module)
    unfuse = rewire.replace_forward(module, layer_recipe)
    assert unfuse is not None
    try:
        core = getattr(module, "attn", module)
        undo_sampling = transformers_deform_attn.switch(core)
    except rewire.CannotRewireError:
        undo_sampling = None  # The walk meets the core again, and reports it.
    if undo_sampling is None:
        unfuse()
        return None

    def undo() -> None:
        undo_sampling()
        unfuse()

    return undo
