"""What holds for every torch op, on the calls that the samples lead to."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import gpu_mirror
from gatherops._torch.op import ALL_OPS
from helpers import Wrapped, assert_same_bits, needs_torch
from samples import copied, op_calls, outcome

every_op = pytest.mark.parametrize("op", ALL_OPS, ids=lambda op: op.name)


def test_each_op_has_a_sample():
    assert {op.name for op in ALL_OPS} == op_calls().keys(), "add one to tests/ops/*/*_samples.py"


@every_op
def test_opcheck(op):
    inputs = copied(op_calls()[op.name])
    refuses_gradients = op.name.endswith(("backward", "box_overlap"))
    # opcheck adds the other results into the first, which for knn holds integers.
    if op.gradient.backward is not None and not refuses_gradients and op.name != "knn":
        for first in [x for x in inputs if torch.is_tensor(x)][:1]:
            first.requires_grad_()
    torch.library.opcheck(op.overload, inputs)


@needs_torch("2.10", "it cannot export a write in place")
@every_op
def test_an_exported_call_gives_the_same_bits(op):
    inputs = op_calls()[op.name]
    indices = [index for index, x in enumerate(inputs) if torch.is_tensor(x)]

    def call(*tensors):
        given = dict(zip(indices, tensors, strict=True))
        return op.overload(*(given.get(i, x) for i, x in enumerate(inputs))), tensors

    def flat(results):
        return [x for x in torch.utils._pytree.tree_leaves(results) if torch.is_tensor(x)]

    tensors = [inputs[index] for index in indices]
    program = torch.export.export(Wrapped(call), copied(tensors)).module()
    assert_same_bits(flat(program(*copied(tensors))), flat(call(*copied(tensors))))


@pytest.mark.parametrize("op", [x for x in ALL_OPS if x.signature.written], ids=lambda op: op.name)
def test_torchs_own_writes_give_the_same_bits(op):
    ours, theirs = (copied(op_calls()[op.name]) for _ in range(2))
    op.overload(*ours)
    op.with_torch_writes(op.signature.unflatten(theirs))
    assert_same_bits(*([x for x in inputs if torch.is_tensor(x)] for inputs in (ours, theirs)))


@pytest.mark.skipif(not gpu_mirror.AVAILABLE, reason="needs a GPU")
@pytest.mark.parametrize(
    "op", [x for x in ALL_OPS if x.name != "rope_table"], ids=lambda op: op.name
)
def test_cuda_agrees_with_the_cpu(op):
    inputs = op_calls()[op.name]
    on_gpu = outcome(op.name, tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs))
    assert_close(on_gpu, outcome(op.name, inputs), check_device=False, rtol=1e-4, atol=1e-4)


def test_arguments_that_differ_from_the_schema_are_refused():
    from gatherops._ops.rope.rotation import ApplyArgs
    from gatherops._torch.signature import Signature

    with pytest.raises(TypeError, match="ApplyArgs must have the arguments of rope"):
        Signature("rope(Tensor q) -> ()", ApplyArgs)
