"""The indices of a call that appends to a cache. src/ops/attention/append_plan.h explains them."""

from typing import NamedTuple

import torch
from torch import Tensor

from gatherops._torch.op import Op


class AppendArgs(NamedTuple):
    cos: Tensor
    sin: Tensor
    cache_seqlens: Tensor
    block_table: Tensor | None
    steps: int
    queries: int
    new_tokens: int
    blocks: int
    page_size: int


class AppendPlan(NamedTuple):
    cos: Tensor
    sin: Tensor
    slots: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor
    cache_rows: Tensor


def _new_plan(args: AppendArgs) -> tuple[Tensor, ...]:
    batch = args.cache_seqlens.shape[0]
    angles = [x.new_empty((batch, args.steps, x.shape[-1])) for x in (args.cos, args.sin)]
    sizes = batch * args.new_tokens, batch, batch + 1, batch
    return (*angles, *[args.cache_seqlens.new_empty(size, dtype=torch.int64) for size in sizes])


plan_op = Op("plan_cache_append", AppendArgs, _new_plan)
