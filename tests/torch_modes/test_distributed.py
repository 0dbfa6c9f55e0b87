import re
import socket

import pytest

from helpers import NEW_TORCH, ROOT, run_python


def on_two_ranks(*program):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    loopback = socket.if_indextoname(1)
    process = run_python(
        "-m",
        "torch.distributed.run",
        *launch,
        *program,
        GLOO_SOCKET_IFNAME=loopback,
        PYTHONPATH=str(ROOT / "tests" / "support"),
    )
    return process.stdout


@pytest.mark.slow
def test_each_wrapper_matches_one_process_even_when_a_rank_has_no_voxels():
    output = on_two_ranks(ROOT / "tests" / "torch_modes" / "ddp_program.py")
    assert output.count("detector trains alike") == 2
    for name in ("sparse.nn", "spconv", "MinkowskiEngine", "torchsparse"):
        sharding = ("fully_shard", "fully_shard by layer") if NEW_TORCH else ()
        for wrapper in ("DDP", "static_graph", "find_unused", *sharding):
            assert output.count(f"{name} under {wrapper} trains alike") == 2


@pytest.mark.slow
def test_sharded_keys_train_as_one_process_does():
    output = on_two_ranks(ROOT / "examples" / "sharded_attention.py", "--train", "--context", 65)
    first, last = map(float, re.search(r"from (\S+) to (\S+)\.\n", output).groups())
    assert last < 0.9 * first
    assert float(re.search(r"one process: (\S+)", output)[1]) < 1e-5


@pytest.mark.parametrize(
    ("context", "held"), [(3000, 1516), pytest.param(0, 16, marks=pytest.mark.slow)]
)
def test_a_sharded_cache_gives_the_whole_ones_attention(context, held):
    output = on_two_ranks(ROOT / "examples" / "sharded_attention.py", "--context", context)
    assert f"holds {held} of {context + 20} tokens" in output
    assert float(re.search(r"one whole cache: (\S+)", output)[1]) < 1e-5
