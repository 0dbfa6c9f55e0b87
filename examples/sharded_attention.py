"""Shard one long KV cache across processes, and join their attention with `merge_attention`.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_attention.py [--train]
"""

import argparse
import functools
import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor

import devices
import gatherops
import sharded_training

HEADS, KV_HEADS, CHANNELS, PAGE = 32, 8, 128, 16


class Shard:
    """One rank's pages of a sequence. Pages are dealt in turn, so the ranks' loads stay even."""

    def __init__(self, most_tokens: int, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        pages = most_tokens // (PAGE * ranks) + 1
        self.k_cache, self.v_cache = torch.empty(2, pages, PAGE, KV_HEADS, CHANNELS)
        self.block_table = torch.arange(pages)[None]
        self.seen = self.held = 0

    def append(self, k: Tensor, v: Tensor) -> None:
        """Take the next tokens, `[T, Hkv, D]`, and keep those that fall on this rank's pages."""
        mine = (self.seen + torch.arange(len(k))) // PAGE % self.ranks == self.rank
        slots = torch.where(mine, self.held + mine.cumsum(0) - 1, -1)
        gatherops.write_kv_cache(k, v, self.k_cache, self.v_cache, slots)
        self.seen += len(k)
        self.held += int(mine.sum())

    def attend(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """The newest token's output and LSE over this rank's keys, of which there may be none."""
        cache = self.k_cache, self.v_cache, self.block_table, torch.tensor([self.held])
        output, lse = gatherops.paged_attention(q, *cache, causal=False, return_lse=True)
        return output, lse


def join(output: Tensor, lse: Tensor) -> Tensor:
    """Attention over all ranks' keys. Each merges in the same order, and so gets the same bits."""
    own = torch.cat([output, lse[..., None]], dim=-1)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own)
    parts = ((part[..., :-1], part[..., -1]) for part in gathered)
    return functools.reduce(lambda a, b: gatherops.merge_attention(*a, *b), parts)[0]


def leave_group() -> None:
    """End the process group."""
    # Torch 2.5 deadlocks if a Gloo thread frees a collective's tensors while the group ends.
    # A barrier's handle keeps the unfreed ones alive, so it has to outlast the group.
    handle = dist.barrier(async_op=True)
    assert handle is not None
    handle.wait()
    dist.destroy_process_group()


def main() -> int:
    """Decode some tokens; the status is 1 if a result differs from that of one whole cache."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", action="store_true", help="train a layer, in place of decoding")
    parser.add_argument("--context", type=int, help="tokens: by default 32768, or 512 in training")
    parser.add_argument("--steps", type=int, default=20, help="tokens to decode, or training steps")
    devices.add_option(parser)
    options = parser.parse_args()
    if options.context is None:
        options.context = 512 if options.train else 32768
    if options.train and options.context < 1:
        parser.error("--context must be at least 1 in training")
    if options.context < 0 or options.steps < 1:
        parser.error("--context must not be negative, and --steps must be at least 1")
    if "RANK" not in os.environ:
        parser.error("start it with torchrun; --help shows how")
    device = devices.choose(options.device)
    if device.type == "cuda" and device.index is None:  # A card for each rank, while they last.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    torch.set_default_device(device)
    if options.train:
        status = sharded_training.train(options.context, options.steps)
        leave_group()
        return status
    rank, ranks = dist.get_rank(), dist.get_world_size()

    total = options.context + options.steps
    shard = Shard(total, rank, ranks)
    whole = Shard(total, 0, 1) if rank == 0 else None  # Only to check against.
    caches = [shard] if whole is None else [shard, whole]
    torch.manual_seed(0)  # The same numbers on every rank stand in for a model's projections.

    def extend(tokens: int) -> None:
        k, v = torch.randn(2, tokens, KV_HEADS, CHANNELS)
        for cache in caches:
            cache.append(k, v)

    for first in range(0, options.context, 1024):
        extend(min(1024, options.context - first))
    worst = torch.zeros(())
    for _ in range(options.steps):
        extend(1)
        q = torch.randn(1, HEADS, CHANNELS)
        output = join(*shard.attend(q))
        if whole is not None:
            worst = worst.maximum((output - whole.attend(q)[0]).abs().max())
    leave_group()

    if rank == 0:
        print(f"Rank 0 of {ranks} holds {shard.held} of {total} tokens.")
        print(f"Largest difference from one whole cache: {worst:.1e}")
    return 0 if worst < 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
