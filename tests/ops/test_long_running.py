"""What a server or a long training run must survive: failed allocations, forks and many calls."""

import ctypes
import gc
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import gatherops
from deform_attn_oracle import make_problem
from gatherops import sparse
from helpers import ROOT, assert_same_bits, run_python
from samples import all_samples
from sparse_oracle import random_coords

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")


def test_a_request_too_large_for_memory_raises_and_later_calls_work():
    program = """
        import resource, psutil, pytest, torch, gatherops
        from gatherops import sparse
        from test_long_running import threaded_results
        from helpers import assert_same_bits

        def huge(*shape, dtype=torch.float32):
            return torch.zeros(shape[-1], dtype=dtype).expand(shape)

        expected = threaded_results()
        limit = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        one, rows = torch.zeros(1, 4, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
        kmap = sparse.kernel_map(one.expand(1100, 4), (1, 1, 1), 1, submanifold=True)
        many, table = 2**30, gatherops.rope_table(4, 8)
        q = huge(1, 1, 1, 8)
        strided = q[..., :1].expand(1, 2**26, 1, 8)
        keys = huge(1, many, 1, 8, dtype=torch.float64)
        in_results = [
            lambda: gatherops.deform_attn(
                q, [(1, 1)], huge(1, many, 1, 1, 1, 2), huge(1, many, 1, 1, 1)
            ),
            lambda: gatherops.attention(huge(1, many, 1, 8), q, q),
            lambda: gatherops.rope(huge(many, 1, 8), None, rows, table),
            lambda: gatherops.rope_table(many, 128),
            lambda: sparse.KernelMap.from_pairs(*[rows] * 3, num_in=many, num_out=1, kernel_size=1),
            lambda: sparse.voxelize(torch.zeros(1, 3), 1, (0, 0, 0, 1, 1, 1), max_points=many),
        ]
        in_scratch = [
            lambda: gatherops.deform_attn(
                strided, [(2**13, 2**13)], huge(1, 1, 1, 1, 1, 2), huge(1, 1, 1, 1, 1)
            ),
            lambda: gatherops.attention(q.double(), keys, keys),
            lambda: sparse.conv(huge(1100, 2**15), huge(1, 1, 1, 2**15, 2**15), kmap),
            lambda: sparse.kernel_map(one.expand(9 * 2**22, 4), (9, 9, 9), 3),
        ]
        for calls, error in ((in_results, RuntimeError), (in_scratch, MemoryError)):
            for call in calls:
                with pytest.raises(error, match="alloc"):
                    call()
                assert_same_bits(threaded_results(), expected)
    """
    run_python(code=program, cwd=Path(__file__).parent, PYTHONPATH=str(ROOT / "tests" / "support"))


def threaded_inputs():
    """Large enough for every call to use two threads."""
    torch.manual_seed(0)
    problem = make_problem(queries=300, channels=32).arguments()
    return problem, torch.randn(1, 200, 8, 64), torch.rand(30_000, 4), torch.randn(3, 3, 3, 4, 16)


def threaded_results(inputs=None):
    """Without torch's own threaded ops, which may hang in a forked child."""
    problem, x, points, weight = inputs or threaded_inputs()
    voxels = sparse.voxelize(points, 0.05, (0, 0, 0, 1, 1, 1))
    kmap = sparse.kernel_map(voxels.coords, (20, 20), 3, stride=2)
    return [
        gatherops.deform_attn(*problem),
        gatherops.attention(x, x, x, causal=True),
        gatherops.rope(x, None, torch.arange(200), gatherops.rope_table(200, 64))[0],
        sparse.conv(voxels.features, weight[0], kmap),
        sparse.max_pool(voxels.features, kmap),
    ]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_loader_workers_do_not_hang():
    torch.set_num_threads(2)
    inputs = threaded_inputs()
    expected = threaded_results(inputs)

    def load(_):
        torch.set_num_threads(2)  # A loader's workers start with one.
        return [result.numpy().tobytes() for result in threaded_results(inputs)]

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    batches = list(DataLoader(range(4), collate_fn=load, **options))
    assert batches == [[result.numpy().tobytes() for result in expected]] * 4
    assert_same_bits(threaded_results(inputs), expected)


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]


def held():
    """The bytes that malloc has handed out, and the blocks that Python's own allocator has."""
    gc.collect()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    info = read()
    return info.field4 + info.field7, sys.getallocatedblocks()


def growth(call, count=10_000):
    torch.set_num_threads(1)  # Waking the others would take most of the time.
    for _ in range(500):
        call()
    before = held()
    for _ in range(count):
        call()
    return [now - then for now, then in zip(held(), before, strict=True)]


def leaks(call):
    # The smallest leak would be 16 bytes or one block a call.
    size, blocks = growth(call)
    return size > 40_000 or blocks > 2_500


def test_the_leak_check_sees_small_leaks():
    kept = [None] * 10_500
    places = iter(range(10_500))
    assert leaks(lambda: kept.__setitem__(next(places), object()))
    malloc = ctypes.CDLL(None).malloc
    assert leaks(lambda: malloc(1))


@pytest.mark.parametrize(
    "name",
    [
        *("deform_attn", "ms_deform_attn_backward", "attention", "paged_attention"),
        *("write_kv_cache", "merge_attention", "rope", "rope_", "rope_table"),
        *("kernel_map", "from_pairs", "conv", "max_pool", "voxelize"),
    ],
)
@pytest.mark.slow
def test_ten_thousand_calls_leak_nothing(name):
    call, _, arguments, _ = all_samples()[name]
    arguments = {key: x.clone() if torch.is_tensor(x) else x for key, x in arguments.items()}
    assert not leaks(lambda: call(**arguments))


def test_training_steps_and_refused_calls_leak_nothing():
    coords = random_coords(9, (4, 4))
    x, weight = torch.randn(9, 2), torch.randn(3, 3, 2, 2, requires_grad=True)

    def step():
        kmap = sparse.kernel_map(coords, (4, 4), 3)
        torch.autograd.grad(sparse.conv(x, weight, kmap).sum(), weight)
        with pytest.raises(ValueError, match="coords"):
            sparse.kernel_map(coords, (1, 1), 1)

    assert not leaks(step)
