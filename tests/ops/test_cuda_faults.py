"""A bad index on a GPU raises from a later call. tests/cpp/cuda/guards_test.cc has each rule."""

import pytest
import torch

import gatherops
import gpu_mirror
from gatherops import sparse
from gatherops.compat import _flash_attn as flash_attn
from helpers import run_python
from sparse_oracle import random_coords

pytestmark = pytest.mark.skipif(not gpu_mirror.AVAILABLE, reason="no GPU")


def rotate(positions, q=None):
    q = torch.ones(len(positions), 1, 8, device="cuda") if q is None else q
    return gatherops.rope(q, None, positions, torch.ones(4, 8, device="cuda"))[0]


def on_gpu(*values):
    return torch.tensor(values).cuda()


LATER_CALLS = {
    "synchronize": gatherops.synchronize,
    "a plain call": lambda: rotate(on_gpu(0)),
    "a call with a gradient": lambda: rotate(
        on_gpu(0), torch.ones(1, 1, 8).cuda().requires_grad_()
    ),
    "a compiled call": lambda: torch.compile(rotate, backend="aot_eager")(on_gpu(0)),
    "a kernel map": lambda: sparse.kernel_map(on_gpu([0, 1]), (4,), 3),
}


@pytest.mark.parametrize("later", LATER_CALLS)
def test_a_later_call_raises_once(later):
    turned = rotate(on_gpu(3, 4))
    assert turned.isnan().flatten(1).all(1).tolist() == [False, True]
    with pytest.raises(ValueError, match="rope: positions must lie within the rotary table"):
        LATER_CALLS[later]()
    LATER_CALLS[later]()
    gatherops.synchronize()


def test_a_replayed_graph_raises_each_time_that_it_meets_one():
    slots, x = on_gpu(0, 1), torch.ones(2, 1, 8).cuda()
    k_cache, v_cache = torch.zeros(2, 1, 4, 1, 8).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gatherops.write_kv_cache(x, x, k_cache, v_cache, slots)
    for last, rule in ((1, None), (4, "be below"), (2, None), (0, "not repeat"), (3, None)):
        slots[1] = last
        graph.replay()
        if rule is None:
            gatherops.synchronize()
        else:
            with pytest.raises(ValueError, match=f"write_kv_cache: slots must {rule}"):
                gatherops.synchronize()
    assert k_cache.eq(1).all()


@pytest.mark.parametrize(
    ("length", "positions", "rule"), [(4, 9, "slots must be below"), (3, 3, "positions must lie")]
)
def test_flash_attn_reports_a_full_cache_and_a_short_table(length, positions, rule):
    x, angles = torch.ones(1, 1, 1, 8).cuda(), torch.ones(positions, 4).cuda()
    caches = torch.zeros(2, 1, 4, 1, 8).cuda()

    def step():
        flash_attn.flash_attn_with_kvcache(x, *caches, x, x, angles, angles, on_gpu(length))
        gatherops.synchronize()

    with pytest.raises(ValueError, match=rule):
        step()


def test_outputs_that_were_edited_unseen_are_not_taken_for_sorted():
    x = sparse.SparseTensor(
        torch.ones(30, 1).cuda(), random_coords(30, (8, 8, 8)).cuda(), (8, 8, 8)
    )
    x = sparse.nn.Conv3d(1, 1, 2, 2).cuda()(x)
    x.coords.data[0, 1] = 3
    with pytest.raises(ValueError, match="must not be edited"):
        x.dense()


@pytest.mark.slow
def test_the_first_call_may_be_captured_and_checking_gives_the_value():
    program = """
        import torch, gatherops
        q, table = torch.ones(1, 1, 8).cuda(), torch.ones(4, 8).cuda()
        positions = torch.tensor([4]).cuda()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            gatherops.rope(q, None, positions, table)
        gatherops.rope(q, None, positions, table)
    """
    run_python(code=program)
    assert "got 4 for token 0" in run_python(code=program, status=1, GATHEROPS_CHECK="1").stderr
