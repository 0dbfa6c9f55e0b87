"""Train an attention layer whose keys are sharded across processes, and compare with one process.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_attention.py --train
"""

import copy
import functools

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gatherops

HEADS, KV_HEADS, CHANNELS = 8, 2, 32
WIDTH = HEADS * CHANNELS


class AllGather(torch.autograd.Function):
    """Every rank's tensor, stacked. A rank's gradient is the sum of what all ranks send back."""

    @staticmethod
    def forward(ctx: object, own: Tensor) -> Tensor:
        """Gather."""
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: object, *incoming: Tensor) -> Tensor:
        """Sum, and keep this rank's part."""
        total = incoming[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[dist.get_rank()]


class Layer(nn.Module):
    """Causal self-attention, for which each rank projects the keys of its own run of tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.to_q, self.to_kv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * KV_HEADS * CHANNELS)
        self.to_output = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, rank: int = 0, ranks: int = 1) -> Tensor:
        """`x` is `[B, S, WIDTH]`, and the same on every rank."""
        first, end = (x.shape[1] * r // ranks for r in (rank, rank + 1))
        q = self.to_q(x).unflatten(-1, (HEADS, CHANNELS))
        k, v = self.to_kv(x[:, first:end]).unflatten(-1, (2, KV_HEADS, CHANNELS)).unbind(2)
        output, lse = gatherops.attention(q, k, v, causal=True, q_offset=-first, return_lse=True)
        if ranks > 1:
            gathered = AllGather.apply(torch.cat([output, lse[..., None]], dim=-1))
            parts = ((part[..., :-1], part[..., -1]) for part in gathered)
            output, _ = functools.reduce(lambda a, b: gatherops.merge_attention(*a, *b), parts)
        return self.to_output(output.flatten(2))  # type: ignore[no-any-return]


def train(tokens: int, steps: int) -> int:
    """The status is 1 if the weights end up other than those of one process."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    sharded, x = Layer(), torch.randn(2, tokens, WIDTH)
    whole = copy.deepcopy(sharded)
    optimizer = torch.optim.SGD([*sharded.parameters(), *whole.parameters()], lr=5.0)
    # Each token is to give the mean of the tokens so far.
    target = x.cumsum(1) / torch.arange(1, tokens + 1)[:, None]
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(sharded(x, rank, ranks), target)
        (loss / ranks + nn.functional.mse_loss(whole(x), target)).backward()
        for parameter in sharded.parameters():
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad)
        optimizer.step()
        losses.append(loss.item())

    pairs = zip(sharded.parameters(), whole.parameters(), strict=True)
    worst = torch.stack([(a - b).detach().abs().max() for a, b in pairs]).max()
    if rank == 0:
        print(f"On {ranks} ranks the loss went from {losses[0]:.5f} to {losses[-1]:.5f}.")
        print(f"Largest difference from the weights of one process: {worst:.1e}")
    return 0 if worst < 1e-5 else 1
