import copy
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import gatherops
import tiny_detectors
import tiny_language_models
from deform_attn_oracle import make_problem
from helpers import run_python, sweep


class Detector(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return tiny_detectors.predictions(self.model, {"pixel_values": pixel_values})


class LanguageModel(Detector):
    def forward(self, input_ids, attention_mask=None):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def stock_and_patched(module):
    patched = copy.deepcopy(module.eval())
    gatherops.patch(patched)
    return module, patched


def our_ops(program):
    targets = (str(node.target).split(".") for node in program.graph.nodes)
    return Counter(parts[1] for parts in targets if parts[0] == "gatherops")


def assert_same_answer(actual, expected):
    assert_close(
        actual, expected.detach(), rtol=1e-4, atol=1e-4 * float(expected.detach().abs().max())
    )


def in_onnxruntime(module, *inputs, **options):
    """Exports a module, checks that its operators are standard, and returns a function."""
    onnxruntime = pytest.importorskip("onnxruntime")
    model = torch.onnx.export(
        module.eval(), inputs, dynamo=True, verbose=False, **options
    ).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [slot.name for slot in session.get_inputs()]
    return lambda *tensors: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in zip(names, tensors, strict=True)})[0]
    )


@pytest.mark.parametrize(
    "family", sweep(["deformable_detr", "rt_detr_v2", "d_fine"], ["deformable_detr"])
)
def test_a_patched_detector_exports_with_our_ops(family):
    model, inputs, layers = tiny_detectors.build(family)
    stock, patched = stock_and_patched(Detector(model))
    program = torch.export.export(patched, (inputs["pixel_values"],))
    assert our_ops(program)["fused_deform_attn"] == layers
    other = torch.randn_like(inputs["pixel_values"])
    assert_same_answer(program.module()(other), stock(other))


@pytest.mark.parametrize(
    ("family", "padding"),
    [("gemma2", "left"), pytest.param("llama", "none", marks=pytest.mark.slow)],
)
def test_a_patched_language_model_exports_for_any_length(family, padding, tmp_path):
    stock, patched = stock_and_patched(LanguageModel(tiny_language_models.build(family)))

    def prompt(length):
        tensors = tuple(tiny_language_models.prompts(padding, length).values())
        return tensors[:1] if padding == "none" else tensors

    lengths = [{1: torch.export.Dim("length", min=2, max=999)}] * len(prompt(13))
    with torch.no_grad():
        program = torch.export.export(patched, prompt(13), dynamic_shapes=lengths)
        expected = stock(*prompt(30))
    assert our_ops(program) == {"attention": 2, "apply_rope": 2}
    assert_same_answer(program.module()(*prompt(30))[:, 4:], expected[:, 4:])

    if family == "llama":
        torch.export.save(program, tmp_path / "model.pt2")
        torch.save((prompt(30), expected), tmp_path / "case.pt")
        elsewhere = """
            import gatherops, torch
            inputs, expected = torch.load("case.pt")
            actual = torch.export.load("model.pt2").module()(*inputs)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        """
        run_python(code=elsewhere, cwd=tmp_path)


@pytest.mark.parametrize("family", ["deformable_detr", "d_fine"])
@pytest.mark.slow
def test_a_patched_detector_runs_in_onnxruntime(family, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # ONNX has no assertions.
    model, inputs, _ = tiny_detectors.build(family)
    _, patched = stock_and_patched(Detector(model))
    other = torch.randn_like(inputs["pixel_values"])
    with torch.no_grad():
        assert_same_answer(in_onnxruntime(patched, inputs["pixel_values"])(other), patched(other))


class Sampler(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, value, locations, weights, shapes=((6, 7), (3, 4)), starts=None):
        return gatherops.deform_attn(
            value, shapes, locations, weights, level_start_index=starts, **self.options
        )


@pytest.mark.parametrize("mode", ["bilinear", "discrete"])
def test_a_direct_call_runs_in_onnxruntime_at_any_size(mode):
    def inputs(**sizes):
        problem = make_problem(points=(3, 2), **sizes)
        problem.locations[0, :3, 0, 1, 0] = torch.tensor([torch.nan, torch.inf, 1e30])
        problem.value[1, 0] = torch.nan
        return problem.value, problem.locations, problem.weights

    sampler = Sampler(points_per_level=[3, 2], mode=mode)
    free = torch.export.Dim.DYNAMIC
    run = in_onnxruntime(sampler, *inputs(), dynamic_shapes=[{0: free}, *[{0: free, 1: free}] * 2])
    other = inputs(batch=3, queries=20)
    assert_close(run(*other), sampler(*other), equal_nan=True)


def test_level_tables_stay_inputs_of_the_onnx_graph():
    value, shapes, *points = make_problem().arguments()
    run = in_onnxruntime(Sampler(), value, *points, torch.tensor(shapes), torch.tensor([0, 42]))
    other = value, *points, torch.tensor([[5, 2], [4, 9]]), torch.tensor([40, 1])
    assert_close(run(*other), Sampler()(*other))
