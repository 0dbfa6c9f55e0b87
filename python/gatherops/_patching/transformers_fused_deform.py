"""Runs a deformable layer of transformers on `fused_deform_attn`, through a `forward` of ours.

A layer gets it only if a probe of the whole layer agrees. Pickles of patched models refer to
`layer_recipe` by name.
"""

import dis
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gatherops._ops.deform_attn import formula as formulas
from gatherops._ops.deform_attn import fused
from gatherops._ops.deform_attn.args import FusedArgs, levels_of
from gatherops._patching import rewire, transformers_deform_attn
from gatherops._patching.fallback import runs_on
from gatherops._patching.second_derivatives import call_twice_differentiably

_POINT_SCALES = ("n_points_scale", "num_points_scale")
# A layer that reads any other argument does something that we do not know of.
_ARGUMENTS = frozenset(
    (
        *("self", "hidden_states", "position_embeddings", "encoder_hidden_states"),
        *("attention_mask", "reference_points"),
        *("spatial_shapes", "spatial_shapes_list", "level_start_index"),
    )
)
# The reference points' last size, and whether each level has its own.
_Form = tuple[int, bool]


class _Family(NamedTuple):
    """How the layers differ."""

    projects: bool  # It has projections for the value and the output.
    mask_keeps: bool | None  # Whether its mask marks pixels or padding; None for other masks.
    flat: bool  # All levels' points lie on one axis.


def _counts(layer: Any) -> list[int] | None:
    """Each level's points, for a layer that keeps them on one axis."""
    return getattr(layer, "n_points_list", None) or getattr(layer, "num_points_list", None)


def _formula(args: FusedArgs) -> Tensor:
    value, references, offsets, logits = transformers_deform_attn.in_one_dtype(*args[:4])
    return formulas.fused_formula(
        FusedArgs(value, references, offsets, logits, args.levels, args.box_scale)
    )


def _attend(family: _Family, layer: Any, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The layer's output, and the weights of its points."""
    queries, pixels = given["hidden_states"], given["encoder_hidden_states"]
    if (positions := given.get("position_embeddings")) is not None:
        queries = queries + positions
    if family.projects:
        pixels = layer.value_proj(pixels)
    if (mask := given.get("attention_mask")) is not None:
        pixels = pixels.masked_fill((~mask if family.mask_keeps else mask).unsqueeze(-1), 0)

    counts = _counts(layer) if family.flat else None
    points = (sum(counts),) if counts else (layer.n_levels, layer.n_points)
    offsets = layer.sampling_offsets(queries).unflatten(-1, (layer.n_heads, *points, 2))
    logits = layer.attention_weights(queries).unflatten(-1, (layer.n_heads, *points))
    levels = levels_of("patch", given["spatial_shapes_list"], None, counts)
    box_scale = float(getattr(layer, "offset_scale", 0.5))
    value = pixels.unflatten(-1, (layer.n_heads, -1))
    args = FusedArgs(value, given["reference_points"], offsets, logits, levels, box_scale)
    sampled = call_twice_differentiably(fused.forward_op, args, _formula)
    weights = logits.flatten(3).softmax(-1).view_as(logits)
    return layer.output_proj(sampled) if family.projects else sampled, weights


def _small_layer(stock: type[nn.Module], family: _Family) -> nn.Module:
    """One of the stock class, with only the members that we know the meaning of."""
    layer: Any = object.__new__(stock)
    nn.Module.__init__(layer)
    layer.d_model, layer.n_heads, layer.n_levels, layer.n_points = 8, 4, 2, 3
    if family.flat:
        layer.n_points_list = layer.num_points_list = [2, 4]
        layer.n_points_scale = layer.num_points_scale = torch.tensor([0.5] * 2 + [0.25] * 4)
        layer.offset_scale = 0.7
    sizes = {"sampling_offsets": 48, "attention_weights": 24}
    for name, size in (
        sizes | {"value_proj": 8, "output_proj": 8} if family.projects else sizes
    ).items():
        layer.add_module(name, nn.Linear(8, size, dtype=torch.float64))
    transformers_deform_attn.give_stock_sampling(layer)
    return layer  # type: ignore[no-any-return]


def _agrees(stock: type[nn.Module], family: _Family, form: _Form) -> bool:
    """Whether the stock `forward` gives what ours does, on small examples."""
    layer, shapes = _small_layer(stock, family), [(5, 7), (2, 3)]
    draw = functools.partial(torch.rand, dtype=torch.float64)
    needed = {
        "hidden_states": draw(2, 5, 8),
        "encoder_hidden_states": draw(2, 41, 8),
        "reference_points": draw(2, 5, 2 if form[1] else 1, form[0]),
        "spatial_shapes": torch.tensor(shapes),
        "spatial_shapes_list": shapes,
        "level_start_index": torch.tensor([0, 35]),
    }
    optional = {"position_embeddings": draw(2, 5, 8), "attention_mask": draw(2, 41) < 0.7}
    if family.mask_keeps is None:
        del optional["attention_mask"]
    names = inspect.signature(stock.forward).parameters
    for trains, given in ((False, needed), (True, needed | optional)):
        given = {name: x for name, x in given.items() if name in names}
        try:
            theirs = stock.forward(layer.train(trains), **given)
            pairs = list(zip(theirs, _attend(family, layer, given), strict=True))
        except Exception:  # It has other members, arguments or shapes.
            return False
        if type(theirs) is not tuple or not all(
            isinstance(a, Tensor) and a.shape == b.shape and torch.allclose(a, b) for a, b in pairs
        ):
            return False
    return True


def _reads_only_known_arguments(forward: Any) -> bool:
    unknown = inspect.signature(forward).parameters.keys() - _ARGUMENTS
    # One instruction may load two variables.
    uses = (x.argval for x in dis.get_instructions(forward) if x.opcode in dis.haslocal)
    used = {name for use in uses for name in (use if isinstance(use, tuple) else [use])}
    return not unknown & (used | set(forward.__code__.co_cellvars))


@functools.cache
def _probe(stock: type[nn.Module], forward: Any) -> tuple[_Family, tuple[_Form, ...]] | None:
    """A class's family, and the forms of reference points for which we compute what it does."""
    if not (
        inspect.isfunction(forward)
        and forward.__globals__["__name__"].startswith("transformers.")
        and not (forward.__closure__ or hasattr(forward, "__wrapped__"))
        and _reads_only_known_arguments(forward)
    ):
        return None
    names = forward.__code__.co_names
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # The probe also takes branches that a model never does.
        torch.default_generator.manual_seed(0)
        for mask_keeps, flat in itertools.product((True, False, None), (False, True)):
            family = _Family("value_proj" in names, mask_keeps, flat)
            forms = itertools.product((2, 4), (False, True))
            if served := tuple(form for form in forms if _agrees(stock, family, form)):
                return family, served
    return None


def _is_as_probed(
    family: _Family, forms: tuple[_Form, ...], layer: Any, given: dict[str, Any]
) -> bool:
    queries, pixels = given.get("hidden_states"), given.get("encoder_hidden_states")
    references, shapes = given.get("reference_points"), given.get("spatial_shapes_list")
    return (
        isinstance(queries, Tensor)
        and isinstance(pixels, Tensor)
        and isinstance(references, Tensor)
        and shapes is not None
        and (family.mask_keeps is not None or given.get("attention_mask") is None)
        and len(shapes) == layer.n_levels
        and (queries.dim(), pixels.dim(), references.dim()) == (3, 3, 4)
        and references.shape[:2] == queries.shape[:2]
        and references.shape[2] in (1, len(shapes))
        and (references.shape[3], references.shape[2] != 1) in forms
        # It would gain nothing, and show that a layer keeps its scales in float32.
        and torch.float64 not in (pixels.dtype, references.dtype)
        and runs_on(pixels, ("onnxruntime",))
    )


def layer_recipe(stock: Any) -> Callable[..., Any]:
    """Our `forward`, for the calls that are like the probe's."""
    theirs: Callable[..., Any] = stock.forward
    if (found := _probe(stock, theirs)) is None:  # A pickle from another version of transformers.
        return theirs
    family, forms = found
    samples_plainly = transformers_deform_attn.plain_sampling_test(stock)
    parameters = list(inspect.signature(theirs).parameters.values())[1:]
    names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)

    @functools.wraps(theirs)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        given = {name: keywords[name] for name in names if name in keywords}
        given.update(zip(names, arguments, strict=False))
        if _is_as_probed(family, forms, self, given) and samples_plainly(self):
            return _attend(family, self, given)
        return theirs(self, *arguments, **keywords)

    return forward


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
    layer: Any = type(module)
    is_stock = layer.__module__.startswith("transformers.") and "forward" not in vars(module)
    if not (
        is_stock
        and hasattr(module, "sampling_offsets")
        and _probe(layer, layer.forward)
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
