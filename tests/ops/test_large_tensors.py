"""Every operator on tensors past 2^31 elements.

A result does not depend on its batch mates, so the far end must have the bits of a small call.
"""

import pytest
import torch

import gatherops
from gatherops import sparse
from helpers import assert_same_bits

pytestmark = pytest.mark.large
HALF = torch.bfloat16


def large(*shape):
    """Ones, but for random numbers in the last 2^20 elements."""
    tensor = torch.ones(shape, dtype=HALF)
    assert tensor.numel() >= 2**31 + 2**20
    tensor.view(-1)[-(2**20) :].normal_()
    return tensor


def test_deform_attn_and_its_gradients():
    def results(value, locations, weights, incoming):
        leaves = [x.detach().requires_grad_() for x in (value, locations, weights)]
        output = gatherops.deform_attn(leaves[0], [(64, 64)], *leaves[1:])
        return [x[-1:].detach() for x in (output, *torch.autograd.grad(output, leaves, incoming))]

    points = torch.rand(2049, 9, 8, 1, 4, 2), torch.rand(2049, 9, 8, 1, 4)
    inputs = large(2049, 4096, 8, 32), *points, torch.randn(2049, 9, 256, dtype=HALF)
    assert_same_bits(results(*inputs), results(*(x[-1:].clone() for x in inputs)))


def test_attention_on_many_queries_and_merging():
    q, (k, v) = large(2049, 256, 32, 128), torch.randn(2, 2049, 3, 8, 128, dtype=HALF)
    whole = gatherops.attention(q, k, v, return_lse=True)
    last = gatherops.attention(q[-1:].clone(), k[-1:], v[-1:], return_lse=True)
    assert_same_bits([x[-1:] for x in whole], last)
    merged = gatherops.merge_attention(*whole, q, whole[1])
    assert_same_bits([x[-1:] for x in merged], gatherops.merge_attention(*last, q[-1:], last[1]))


@pytest.mark.parametrize("queries", [1, 40])
def test_the_far_pages_of_a_cache(queries):
    blocks = 2**17 + 64
    caches = large(blocks, 16, 8, 128), large(blocks, 16, 8, 128)
    q, (k, v) = torch.randn(queries, 32, 128, dtype=HALF), torch.randn(2, 48, 8, 128, dtype=HALF)
    gatherops.write_kv_cache(k, v, *caches, torch.arange(16 * blocks - 48, 16 * blocks).int())
    assert_same_bits([cache[-3:].flatten(0, 1) for cache in caches], [k, v])
    tables = torch.arange(blocks - 3, blocks)[None].int(), torch.tensor([48])
    ends = torch.tensor([0, queries])
    paged = gatherops.paged_attention(q, *caches, *tables, causal=True, cu_seqlens_q=ends)
    far = torch.tensor([16 * blocks - 48, 16 * blocks])
    packed = gatherops.varlen_attention(
        q, *(x.flatten(0, 1) for x in caches), ends, far, causal=True
    )
    expected = gatherops.attention(q[None], k[None], v[None], causal=True)[0]
    assert_same_bits([paged, packed], [expected, expected])


def test_rope():
    q = large(2**19 + 256, 32, 128)
    positions, table = torch.randint(999, (len(q),)), gatherops.rope_table(999, 128)
    expected, _ = gatherops.rope(q[-256:].clone(), None, positions[-256:], table)
    assert_same_bits([gatherops.rope(q, None, positions, table)[0][-256:]], [expected])
    gatherops.rope_(q, None, positions, table)
    assert_same_bits([q[-256:]], [expected])


@pytest.mark.parametrize("name", ["conv", "max_pool", "avg_pool"])
def test_sparse_layers_and_their_gradients(name):
    side = 4096  # One sample's rows, which the random numbers fill.
    cells = torch.arange(2049 * side)
    coords = torch.stack([cells // side, cells % side], dim=1).int()
    weight = torch.randn(3, 256, 8, dtype=HALF)

    def results(features, sites):
        kmap = sparse.kernel_map(sites, (side,), 3, stride=32, padding=1)
        leaves = features.detach().requires_grad_(), weight.detach().requires_grad_()
        output = (
            sparse.conv(*leaves, kmap) if name == "conv" else getattr(sparse, name)(leaves[0], kmap)
        )
        incoming = torch.zeros_like(output)
        incoming[-side // 32 :] = 1
        gradients = torch.autograd.grad(output, leaves, incoming, materialize_grads=True)
        return [output[-side // 32 :].detach(), gradients[0][-side:]], gradients[1]

    features = large(len(coords), 256)
    far, far_weight = results(features, coords)
    near, near_weight = results(features[-side:].clone(), coords[:side])
    assert_same_bits(far, near)
    torch.testing.assert_close(far_weight, near_weight)


def test_voxelize():
    points = large(2**23 + 4096, 256)
    bounds = (-1, -1, -1, 1, 1, 1)  # The rows of ones lie on the bound, which is excluded.
    far, near = (sparse.voxelize(x, 0.5, bounds) for x in (points, points[-4096:].clone()))
    assert len(far.coords) == 64
    assert_same_bits([*far[:3], far.point_to_voxel[-4096:]], near)
