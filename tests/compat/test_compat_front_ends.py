"""`fuse`, the compiler and export reach the drop-ins whose tensors carry a stride."""

import pytest
import torch
from torch.testing import assert_close

from gatherops import sparse
from helpers import counted_ops, needs_torch
from strided_networks import LIBRARIES, Network, cloud

pytestmark = pytest.mark.parametrize("library", LIBRARIES)


def test_fuse_folds_their_norms_and_relus(library):
    network, inputs = Network(library).eval(), cloud(200)
    fused = sparse.fuse(network)
    assert not any(isinstance(x, (torch.nn.BatchNorm1d, torch.nn.ReLU)) for x in fused.modules())
    with counted_ops() as counts:
        output = fused(*inputs)
    assert counts["gatherops::sparse_conv_fused"] == 2
    assert output.any()
    assert_close(output, network(*inputs))


def test_they_compile_and_train(library):
    network, inputs = Network(library), cloud(200)
    outputs = [each(*inputs) for each in (network, torch.compile(network, backend="eager"))]
    assert_close(*([x, *torch.autograd.grad(x.sum(), network.parameters())] for x in outputs))


@needs_torch("2.8", "it cannot export sizes that depend on the data so")
def test_an_exported_network_takes_any_cloud(library):
    network, rows = Network(library).eval(), {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(network, cloud(50), dynamic_shapes=(rows, rows)).module()
    for inputs in (cloud(300), cloud(20)):
        assert_close(exported(*inputs), network(*inputs))
