import importlib
import sys
import types

import pytest
import torch

from deform_attn_oracle import make_problem
from gatherops import compat
from helpers import counted_ops

NAMES = ["MultiScaleDeformableAttention", "groundingdino._C", "mx_driving", "mmcv._ext"]
IM2COL_STEP = 2  # The original refuses a batch of 3 with it.


@pytest.fixture(autouse=True)
def _clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [*NAMES, "groundingdino", "mmcv"]:
        sys.modules.pop(name, None)


def five_arguments(problem):
    value, shapes, locations, weights = problem.arguments()
    return [value, torch.tensor(shapes), torch.tensor([0, 42]), locations, weights]


def imported(name):
    compat.install(name)
    return importlib.import_module(name)


@pytest.mark.parametrize("name", NAMES[:2])
def test_extension_functions(name):
    extension = imported(name)
    problem = make_problem(batch=3)
    with counted_ops() as counts:
        output = extension.ms_deform_attn_forward(*five_arguments(problem), IM2COL_STEP)
        gradients = extension.ms_deform_attn_backward(
            *five_arguments(problem), problem.grad_output, IM2COL_STEP
        )
    assert counts["gatherops::deform_attn"] == counts["gatherops::deform_attn_backward"] == 1
    problem.assert_accurate([output, *gradients])


def test_mmcvs_extension_fills_its_buffers_and_names_an_operator_that_it_lacks():
    extension, problem = imported("mmcv._ext"), make_problem(batch=3)
    five = five_arguments(problem)
    output = extension.ms_deform_attn_forward(*five, im2col_step=IM2COL_STEP)
    buffers = [torch.zeros_like(five[i]) for i in (0, 3, 4)]
    extension.ms_deform_attn_backward(*five, problem.grad_output, *buffers, im2col_step=IM2COL_STEP)
    problem.assert_accurate([output, *buffers])
    assert not hasattr(extension, "__path__")
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.softnms is not available"):
        extension.softnms(output)


def test_mmcvs_function_casts_the_points_for_the_value():
    value, *tables, locations, weights = five_arguments(make_problem())
    apply = compat.mmcv.MultiScaleDeformableAttnFunction.apply
    expected = apply(value, *tables, locations, weights.half().float(), 64)
    assert torch.equal(apply(value, *tables, locations.double(), weights.half(), 64), expected)


def test_extension_inside_a_callers_function_under_autocast():
    extension = imported(NAMES[0])

    class Caller(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *five):
            ctx.save_for_backward(*five)
            return extension.ms_deform_attn_forward(*five, IM2COL_STEP)

        @staticmethod
        def backward(ctx, incoming):
            value, *points = extension.ms_deform_attn_backward(*ctx.saved_tensors, incoming, 64)
            return value, None, None, *points

    problem = make_problem()
    problem.weights = problem.weights.bfloat16()
    five = five_arguments(problem)
    leaves = [five[i].requires_grad_() for i in (0, 3, 4)]
    with torch.autocast("cpu"):
        output = Caller.apply(*five)
    problem.assert_accurate([output, *torch.autograd.grad(output, leaves, problem.grad_output)])


@pytest.mark.parametrize(
    "call",
    [
        lambda *five: imported("mx_driving").multi_scale_deformable_attn(*five),
        lambda *five: compat.mmcv.MultiScaleDeformableAttnFunction.apply(*five, IM2COL_STEP),
        lambda *five: compat.mmcv.multi_scale_deformable_attn_pytorch(*five[:2], *five[3:]),
    ],
    ids=["mx_driving", "mmcv function", "mmcv pytorch"],
)
def test_differentiable_drop_ins(call):
    problem = make_problem(batch=3)
    five = five_arguments(problem)
    leaves = [five[i].requires_grad_() for i in (0, 3, 4)]
    with counted_ops() as counts:
        output = call(*five)
    assert counts["gatherops::deform_attn"] == 1
    problem.assert_accurate([output, *torch.autograd.grad(output, leaves, problem.grad_output)])


@pytest.mark.parametrize("name", NAMES)
def test_install_is_idempotent(name):
    module = imported(name)
    finders = list(sys.meta_path)
    assert imported(name) is module
    assert sys.meta_path == finders


@pytest.mark.parametrize("name", NAMES)
def test_install_refuses_once_the_real_one_is_imported(name):
    real = sys.modules[name] = types.ModuleType(name)
    with pytest.raises(RuntimeError, match=f"{name} is already imported"):
        compat.install(name)
    assert sys.modules[name] is real


@pytest.mark.parametrize("imported_first", [False, True])
def test_the_users_groundingdino_package_stays_theirs(tmp_path, monkeypatch, imported_first):
    (tmp_path / "groundingdino").mkdir()
    (tmp_path / "groundingdino" / "__init__.py").write_text("theirs = True")
    (tmp_path / "groundingdino" / "_C.py").write_text("raise ImportError('a broken build')")
    monkeypatch.syspath_prepend(tmp_path)
    if imported_first:
        importlib.import_module("groundingdino")
    compat.install("groundingdino._C")

    import groundingdino
    from groundingdino import _C

    assert groundingdino.theirs
    assert groundingdino._C.ms_deform_attn_forward is _C.ms_deform_attn_forward


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"one of .*mx_driving.* got 'mmcv'"):
        compat.install("mmcv")


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [
        ("torchsparse", None, 'name the one .*version="1.4"'),
        ("torchsparse", "2.0", "must be one of"),
        ("spconv", "2.3", "only torchsparse"),
    ],
)
def test_a_version_is_never_guessed(name, version, message):
    with pytest.raises(ValueError, match=message):
        compat.install(name, version=version)


def test_mx_driving_and_mmcv_cast_the_points_to_suit_the_value():
    value, shapes, starts, *points = five_arguments(make_problem())
    narrow = [x.half() for x in points]
    expected = compat.mmcv.multi_scale_deformable_attn_pytorch(
        value, shapes, *(x.float() for x in narrow)
    )
    assert compat.mmcv.multi_scale_deformable_attn_pytorch(value, shapes, *narrow).equal(expected)
    sample = imported("mx_driving").multi_scale_deformable_attn
    assert sample(value, shapes, starts, *narrow).equal(expected)
