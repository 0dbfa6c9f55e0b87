import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import gatherops
from helpers import ROOT, counted_ops, run_python, sweep
from tiny_detectors import FAMILIES, build, predictions

PLAIN, FUSED = "gatherops::deform_attn", "gatherops::fused_deform_attn"
# The fused call has no discrete mode.
UNFUSED = [family for family in FAMILIES if "discrete" in family]
every_family = pytest.mark.parametrize("family", FAMILIES)
# One family for each way in which transformers reaches the operator.
ENTRY_POINTS = ["deformable_detr", "rt_detr_v2", "d_fine", "mask2former"]
entry_points_first = pytest.mark.parametrize("family", sweep(FAMILIES, ENTRY_POINTS))
every_entry_point = pytest.mark.parametrize("family", ENTRY_POINTS)


def ours(counts, suffix=""):
    return counts[PLAIN + suffix] + counts[FUSED + suffix]


def infer(model, inputs):
    """The predictions, and how often our kernel ran."""
    with torch.no_grad(), counted_ops() as counts:
        return predictions(model, inputs), counts


def kernel_calls(model, inputs):
    return ours(infer(model, inputs)[1])


def picklable(model):
    """Drops the hooks that keep some stock models from pickling; transformers puts them back."""
    for module in model.modules():
        module._forward_hooks.clear()
        vars(module).pop("_output_capturing_hooks_installed", None)
    return model


def first_layer(model):
    return next(module for module in model.modules() if hasattr(module, "sampling_offsets"))


def record_first_layer(model, inputs):
    """The positional and keyword arguments and the output of its call."""
    calls = []
    with first_layer(model).register_forward_hook(
        lambda _, *call: calls.append(call), with_kwargs=True
    ):
        infer(model, inputs)
    return calls[0]


def train_step(model, inputs):
    # OmDet-Turbo keeps text embeddings, with their autograd graph, between calls.
    model = copy.deepcopy(model)
    output = predictions(model, inputs)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return output.detach(), gradients


def test_every_family_in_transformers_has_a_tiny_model():
    pattern = re.compile(r"class MultiScaleDeformableAttention\b|def multi_scale_deformable_att")
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    found = {file.parent.name for file in files if pattern.search(file.read_text())}
    assert len(found & set(FAMILIES)) >= 14
    if untested := found - set(FAMILIES):
        pytest.skip(f"this transformers has newer families: {sorted(untested)}")


@every_family
def test_our_kernels_run_and_match_stock(family):
    model, inputs, layers = build(family)
    expected, expected_gradients = train_step(model, inputs)
    assert any("attention_weights" in name and g.any() for name, g in expected_gradients.items())

    assert gatherops.patch(model).replaced["deform_attn"] == layers
    # Without gradients, the model's plain attention runs on our kernel too.
    inferred, _ = infer(copy.deepcopy(model), inputs)
    assert_close(inferred, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))
    with counted_ops() as counts:
        output, gradients = train_step(model, inputs)
    assert ours(counts) == ours(counts, "_backward") == layers
    # There it gives its sampling function a tensor of shapes.
    is_older_oneformer = family == "oneformer" and transformers.__version__.startswith("5.17.")
    assert counts[PLAIN] == (layers if family in UNFUSED or is_older_oneformer else 0)
    assert_close(output, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))

    # Stock gives no location gradient in discrete mode, where ours is zero.
    assert not any(gradients[name].any() for name in gradients.keys() - expected_gradients.keys())
    noise = 1e-6 * max(float(g.abs().max()) for g in expected_gradients.values())
    for name, gradient in expected_gradients.items():
        tolerance = 1e-4 * float(gradient.abs().max()) + noise
        assert_close(gradients[name], gradient, rtol=0, atol=tolerance, msg=name)


@entry_points_first
def test_only_this_model_changes_and_undo_restores_it(family):
    model, inputs, _ = build(family)
    sibling = type(model)(model.config).eval()
    stock, _ = infer(model, inputs)
    state = copy.deepcopy(model.state_dict())
    classes = [type(module) for module in model.modules()]

    patch = gatherops.patch(model)
    assert list(model.state_dict()) == list(state)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert kernel_calls(sibling, inputs) == 0

    patch.undo()
    restored, counts = infer(model, inputs)
    assert ours(counts) == 0
    assert torch.equal(restored, stock)
    assert [type(module) for module in model.modules()] == classes


@entry_points_first
def test_copies_and_pickles_stay_patched(family):
    model, inputs, layers = build(family)
    patch = gatherops.patch(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(picklable(model)))]
    expected, _ = infer(model, inputs)
    patch.undo()
    for clone in copies:
        output, counts = infer(clone, inputs)
        assert ours(counts) == layers
        assert torch.equal(output, expected)


def test_pickles_open_in_a_fresh_process(tmp_path):
    saved = []
    for family in ENTRY_POINTS:
        model, inputs, layers = build(family)
        gatherops.patch(model)
        saved.append((picklable(model), inputs, layers))
    torch.save(saved, tmp_path / "models.pt")
    program = """
        import sys, torch
        from helpers import counted_ops
        for model, inputs, layers in torch.load(sys.argv[1], weights_only=False):
            with counted_ops() as counts:
                model(**inputs)
            assert sum(n for op, n in counts.items() if op.endswith("deform_attn")) == layers
    """
    run_python(tmp_path / "models.pt", code=program, cwd=ROOT / "tests" / "support")


@every_entry_point
def test_checkpoints_load_into_a_stock_model(family, tmp_path):
    model, inputs, _ = build(family)
    expected, _ = infer(model, inputs)
    gatherops.patch(model)
    model.save_pretrained(tmp_path)
    assert_close(infer(type(model).from_pretrained(tmp_path), inputs)[0], expected)


@every_entry_point
def test_compiled_layers_keep_their_own_kernels(family):
    if family in ("rt_detr_v2", "d_fine") and torch.__version__ < "2.13":
        pytest.skip("before torch 2.13, their stock layers do not compile whole")
    torch.compiler.reset()
    model, inputs, _ = build(family)
    arguments, keywords, expected = record_first_layer(model, inputs)
    stock = copy.deepcopy(model)
    gatherops.patch(model)
    for candidate, calls in ((stock, 0), (model, 1), (stock, 0)):
        layer = torch.compile(first_layer(candidate), backend="eager", fullgraph=True)
        with torch.no_grad():
            layer(*arguments, **keywords)
            with counted_ops() as counts:
                assert_close(layer(*arguments, **keywords), expected, rtol=1e-4, atol=1e-4)
        assert ours(counts) == calls


@every_entry_point
@pytest.mark.parametrize(
    ("how", "tolerance"), [("autocast", 0.03), ("bfloat16", 0.05), ("float64", 1e-12)]
)
def test_other_precisions(family, how, tolerance):
    model, inputs, _ = build(family)
    if how != "autocast":
        model.to(getattr(torch, how))
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    exact_layer = copy.deepcopy(first_layer(model)).double()
    gatherops.patch(model)
    # One layer is compared, since rounding reorders the queries that a whole detector selects.
    with torch.autocast("cpu", enabled=how == "autocast"):
        *call, (output, _) = record_first_layer(model, inputs)
    arguments, keywords = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, call
    )
    expected = exact_layer(*arguments, **keywords)[0].detach()
    assert_close(output.double(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))


@pytest.mark.parametrize("family", ["deformable_detr", "mask2former"])
def test_other_devices_run_the_stock_code(family):
    model, _, _ = build(family)
    gatherops.patch(model)
    layer = first_layer(model).to("meta")
    pixels = torch.empty(1, 4 * layer.n_levels, 32, device="meta")
    tables = {"spatial_shapes_list": [(2, 2)] * layer.n_levels}
    boxes = torch.empty(1, pixels.shape[1], layer.n_levels, 4, device="meta")
    with counted_ops() as counts:
        layer(pixels, encoder_hidden_states=pixels, reference_points=boxes, **tables)
    assert (ours(counts), counts["aten::grid_sampler"]) == (0, layer.n_levels)


@every_entry_point
def test_patching_twice_changes_nothing(family):
    model, inputs, layers = build(family)
    gatherops.patch(model)
    with pytest.warns(UserWarning, match="patched already"):
        second = gatherops.patch(model)
    assert second.replaced["deform_attn"] == 0
    second.undo()
    assert kernel_calls(model, inputs) == layers


def test_a_wrapped_forward_is_reported_and_left():
    model, inputs, layers = build("deformable_detr")
    core = model.model.encoder.layers[0].self_attn.attn
    core.forward = core.forward
    with pytest.warns(UserWarning, match=r"encoder\.layers\.0\.self_attn\.attn \(another library"):
        patch = gatherops.patch(model)
    assert patch.replaced["deform_attn"] == kernel_calls(model, inputs) == layers - 1


def test_a_fused_layer_still_returns_its_weights_and_calls_the_hooks_of_its_core():
    model, inputs, layers = build("deformable_detr")
    *_, (_, weights) = record_first_layer(model, inputs)
    gatherops.patch(model)
    assert_close(record_first_layer(model, inputs)[2][1], weights)

    seen = []
    with first_layer(model).attn.register_forward_hook(lambda *call: seen.append(call)):
        _, counts = infer(model, inputs)
    assert (len(seen), counts[PLAIN], counts[FUSED]) == (1, 1, layers - 1)


def test_a_layer_with_other_arithmetic_keeps_it():
    model, inputs, layers = build("d_fine")
    first_layer(model).num_points_scale *= 3
    expected, _ = infer(model, inputs)
    gatherops.patch(model)
    output, counts = infer(model, inputs)
    assert (counts[PLAIN], counts[FUSED]) == (1, layers - 1)
    assert_close(output, expected, rtol=1e-4, atol=1e-4)


def test_a_fused_layer_has_the_stock_second_derivative():
    model, inputs, _ = build("deformable_detr")
    arguments, keywords, _ = record_first_layer(model, inputs)

    def through_the_weights():
        layer = first_layer(model)
        output, weights = layer(*arguments, **keywords)
        loss = output.square().sum() + weights.square().sum()
        (slope,) = torch.autograd.grad(loss, layer.attention_weights.bias, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), layer.output_proj.weight)

    expected = through_the_weights()
    gatherops.patch(model)
    assert_close(
        through_the_weights(), expected, rtol=1e-3, atol=1e-3 * float(expected[1][0].abs().max())
    )


def test_a_look_alike_is_not_patched():
    class MultiScaleDeformableAttention(torch.nn.Module):
        def forward(self, query):
            return query

    with pytest.warns(UserWarning, match="nothing in this Sequential matched"):
        assert not gatherops.patch(torch.nn.Sequential(MultiScaleDeformableAttention())).replaced


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        gatherops.patch("model")
    with pytest.raises(ValueError, match=r"ops must be among .* got \['deform'\]"):
        gatherops.patch(torch.nn.Identity(), ops=["deform"])
