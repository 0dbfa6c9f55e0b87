"""Draws tokens, for all of a step's rows at once. `slots` maps rows to the runner's tables."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gatherops_vllm.host.operators import operator


def _splitmix64(state: NDArray[Any]) -> Any:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def _uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """In [0, 1), and fixed by each row's seed and position."""
    keys, counters = (x.numpy().astype(np.uint64) for x in (seeds, positions))
    return torch.from_numpy((_splitmix64(_splitmix64(keys) + counters) >> np.uint64(11)) * 2.0**-53)


@operator
def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    divide: bool,
    drafting: bool,
    wide: bool,
) -> Tensor:
    """Invert the cumulative distribution, which takes one random number for a row."""
    chosen = torch.from_numpy(logits.float().numpy().argmax(-1))
    (rows,) = ((slots >= 0) & (temperatures[slots] != 0)).nonzero(as_tuple=True)
    if len(rows):
        scores = logits[rows].float()
        if divide:
            scores /= temperatures[slots[rows], None]
        sums = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
        drawn = _uniform(seeds[slots[rows]], positions[rows])[:, None] * sums[:, -1:]
        found = torch.searchsorted(sums, drawn, right=True)[:, 0]
        # A row that allows no token has no distribution.
        chosen[rows] = found.where(found < logits.shape[1], chosen[rows])
    return chosen


@operator
def cpu_topk_topp_exact(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True))


# Other processors than x86 come by the next three names.
@operator
def cpu_topk_topp_sampling(logits: Tensor, k: Tensor, p: Tensor) -> None:
    cpu_topk_topp_exact(logits, k, p)


@operator
def cpu_topk_sampling(logits: Tensor, k: Tensor) -> None:
    cpu_topk_topp_exact(logits, k, None)


@operator
def cpu_topp_sampling(logits: Tensor, p: Tensor) -> None:
    cpu_topk_topp_exact(logits, None, p)


def _entries(slots: Tensor, counts: Tensor, width: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The row of each entry of the rows' lists, and its place in a table of `[slots, width]`."""
    rows, columns = (torch.arange(width) < counts[:, None]).nonzero(as_tuple=True)
    return rows, (slots[rows], columns)


@operator
def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_restore: Tensor,
    stops: Tensor,
    check: bool,
) -> None:
    """Keep only the allowed tokens, add the biases, and bar stopping before the least length."""
    live = slots >= 0
    rows, places = _entries(slots, num_allowed[slots] * live, allowed.shape[1])
    kept = logits[rows, allowed[places]]
    logits[rows.unique()] = -torch.inf
    logits[rows, allowed[places]] = kept

    rows, places = _entries(slots, num_biased[slots] * live, biased.shape[1])
    logits[rows, biased[places]] += biases[places]

    too_short = live & (positions + 1 < min_lens[slots])
    rows, places = _entries(slots, num_stops[slots] * too_short, stops.shape[1])
    kept = logits[rows, stops[places]]
    logits[rows, stops[places]] = -torch.inf
    if check:  # A grammar may allow nothing but stopping.
        stuck = (may_restore[slots].bool() & logits.isneginf().all(-1))[rows]
        logits[rows[stuck], stops[places][stuck]] = kept[stuck]
