"""Deformable attention as a citizen of PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import gatherops
from deform_attn_oracle import make_problem
from gatherops._ops.deform_attn import plain
from gatherops._ops.deform_attn.args import DeformBackwardArgs
from helpers import assert_same_bits, counted_ops


def leaves(problem):
    return [x.clone().requires_grad_() for x in (problem.value, problem.locations, problem.weights)]


@pytest.mark.parametrize("table", [list, torch.tensor])
@pytest.mark.parametrize(
    ("dtype", "mode"), [(torch.float32, "bilinear"), (torch.bfloat16, "discrete")]
)
def test_opcheck(table, dtype, mode):
    problem = make_problem(points=(3, 2), dtype=dtype, point_dtype=torch.float32)
    value, locations, weights = leaves(problem)
    args = plain.args_of(
        value, table(problem.shapes), locations, weights, table([0, 42]), problem.points, mode
    )
    inputs = tuple(plain.forward_op.signature.flatten(args))
    torch.library.opcheck(torch.ops.gatherops.deform_attn.default, inputs)
    detached = [x.detach() for x in inputs[:3]] + list(inputs[3:])
    torch.library.opcheck(
        torch.ops.gatherops.deform_attn_backward.default,
        (problem.grad_output, [True, False, True], *detached),
    )


@pytest.mark.parametrize("mode", ["bilinear", "discrete"])
def test_gradcheck(mode):
    problem = make_problem(
        points=(2, 1), batch=1, queries=3, heads=2, channels=3, dtype=torch.float64
    )

    def function(value, *points):
        return gatherops.deform_attn(
            value, problem.shapes, *points, points_per_level=[2, 1], mode=mode
        )

    assert torch.autograd.gradcheck(function, leaves(problem))


def test_gradients_that_are_not_wanted_are_not_made():
    problem = make_problem()
    args = plain.args_of(*problem.arguments())
    gradients = plain.backward_op(
        DeformBackwardArgs(problem.grad_output, [False, False, True], args)
    )
    assert [g.numel() for g in gradients] == [0, 0, problem.weights.numel()]


def test_double_backward_raises():
    value, *rest = make_problem().arguments()
    output = gatherops.deform_attn(value.requires_grad_(), *rest)
    (gradient,) = torch.autograd.grad(output.square().sum(), value, create_graph=True)
    with pytest.raises(RuntimeError, match="deform_attn: a double backward"):
        gradient.sum().backward()


def test_forward_mode_raises():
    value, *rest = make_problem().arguments()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gatherops.deform_attn(forward_ad.make_dual(value, value), *rest)


@pytest.mark.parametrize("value_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_widens_and_never_narrows(value_dtype):
    problem = make_problem(dtype=value_dtype, point_dtype=torch.float32)
    problem.weights = problem.weights.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        results = problem.ours()
    problem.weights = problem.weights.float()
    expected = problem.ours()
    assert_same_bits(results, [*expected[:3], expected[3].bfloat16()])


@pytest.mark.parametrize("table", [list, torch.tensor])
def test_compiles_whole_with_changing_sizes(table):
    torch.compiler.reset()

    def layer(value, shapes, locations, weights, **options):
        return gatherops.deform_attn(value * 2, shapes, locations, weights, **options) + 1

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for step, shapes in enumerate([[(6, 7), (3, 4)], [(9, 10), (5, 6)]]):
        problem = make_problem(shapes, queries=11 + 2 * step)
        problem.shapes = table(shapes)
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            assert_close(problem.results(compiled), problem.results(layer))


def test_export_keeps_the_op():
    value, shapes, locations, weights = make_problem().arguments()

    class Layer(torch.nn.Module):
        def forward(self, value, locations, weights):
            return gatherops.deform_attn(value, shapes, locations, weights)

    program = torch.export.export(Layer(), (value, locations, weights))
    assert "gatherops.deform_attn" in program.graph_module.code
    assert torch.equal(
        program.module()(-value, locations, weights), -Layer()(value, locations, weights)
    )


def test_meta_tensors():
    value, shapes, *points = make_problem().map(lambda x: x.to("meta")).arguments()
    assert gatherops.deform_attn(value, shapes, *points).shape == (2, 11, 24)


def test_lazily_negated_views():
    value, *rest = make_problem().arguments()
    negated = torch.complex(value, value).conj().imag
    assert negated.is_neg()
    assert torch.equal(gatherops.deform_attn(negated, *rest), -gatherops.deform_attn(value, *rest))


def test_strided_input_is_not_copied():
    value, *rest = make_problem().arguments()
    fused = torch.cat([value, value], dim=-1)
    with torch.inference_mode(), counted_ops() as counts:
        gatherops.deform_attn(fused[..., :8], *rest)
    assert counts["gatherops::deform_attn"] == 1
    assert counts["aten::copy_"] == 0


def test_calls_from_several_threads():
    problems = [make_problem(queries=300, channels=32, seed=seed) for seed in range(4)]
    expected = [problem.ours() for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(
            pool.map(lambda p: p.ours(), problems * 10), expected * 10, strict=True
        ):
            assert_same_bits(results, wanted)
