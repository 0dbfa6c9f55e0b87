"""The runner's bookkeeping, for all of a step's requests at once.

A request has a *row* in the step's batch and a *slot* in the runner's tables, and `slots[row]` maps
one to the other. `starts` divides the batch's tokens among the rows. `done` counts the tokens of
each slot that are in the cache, and `history` holds them all.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gatherops_vllm.host.operators import operator

Array = NDArray[Any]


def _tokens(slots: Tensor, starts: Tensor) -> tuple[Array, Array]:
    """Each token's slot, and its number among that request's tokens in this step."""
    edges = starts.numpy()[: len(slots) + 1]
    counts = np.diff(edges)
    return slots.numpy().repeat(counts), np.arange(edges[-1]) - edges[:-1].repeat(counts)


@operator
def gather_block_table_cpu(
    tables: Tensor, out: Tensor, slots: Tensor, used: Tensor, rows: int
) -> None:
    chosen = slots.numpy()
    width = used.numpy()[chosen].max(initial=0)
    out.numpy()[: len(chosen), :width] = tables.numpy()[chosen, :width]


@operator
def compute_slot_mapping_cpu(
    tables: Tensor,
    out: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    page: int,
    enabled: bool,
    padding: int,
) -> None:
    mapping = out.numpy()
    mapping[:] = padding
    if enabled:
        owners, _ = _tokens(slots, starts)
        pages, offsets = np.divmod(positions.numpy()[: len(owners)], page)
        mapping[: len(owners)] = tables.numpy()[owners, pages].astype(np.int64) * page + offsets


@operator
def prepare_prefill_inputs_cpu(
    ids: Tensor,
    following: Tensor,
    slots: Tensor,
    starts: Tensor,
    history: Tensor,
    prompt_lens: Tensor,
    done: Tensor,
) -> None:
    """Copy in the prompts' tokens. `following` is for drafting, which this runner refuses."""
    owners, numbers = _tokens(slots, starts)
    first = done.numpy()[owners]
    (places,) = (first < prompt_lens.numpy()[owners]).nonzero()
    ids.numpy()[places] = history.numpy()[owners[places], (first + numbers)[places]]


@operator
def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, numbers = _tokens(slots, starts)
    positions.numpy()[: len(owners)] = done.numpy()[owners] + numbers
    rows = len(slots)
    lengths.numpy()[:rows] = done.numpy()[slots.numpy()] + np.diff(starts.numpy()[: rows + 1])
    lengths.numpy()[rows:] = 0


@operator
def prepare_mrope_positions_cpu(
    out: Tensor,
    of_prompts: Tensor,
    shifts: Tensor,
    slots: Tensor,
    starts: Tensor,
    prompt_lens: Tensor,
    done: Tensor,
) -> None:
    """A prompt's positions are in a table. Later ones count on from where those end."""
    owners, numbers = _tokens(slots, starts)
    first, axes = done.numpy()[owners], len(out)
    plain = first + numbers
    listed = of_prompts.numpy()[owners * axes + np.arange(axes)[:, None], plain]
    in_prompt = first < prompt_lens.numpy()[owners]
    out.numpy()[:, : len(owners)] = np.where(in_prompt, listed, plain + shifts.numpy()[owners])


@operator
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor,
    slots: Tensor,
    last: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lens: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logits: int,
    new_tokens: int,
) -> Tensor:
    """Feed each request its last token, and return the tokens whose logits are wanted."""
    rows, chosen = len(slots), slots.numpy()
    if logits != rows or new_tokens != 1:
        raise NotImplementedError("gatherops-vllm does not serve speculative decoding")
    ends = starts.numpy()[1 : rows + 1].astype(np.int64) - 1
    generating = lengths.numpy()[:rows] > prompt_lens.numpy()[chosen]
    ids.numpy()[ends[generating]] = last.numpy().reshape(-1)[chosen[generating]]
    return torch.from_numpy(ends)


@operator
def post_update_cpu(
    slots: Tensor,
    done: Tensor,
    last: Tensor,
    counts: Tensor | None,
    sampled: Tensor,
    kept: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    history: Tensor,
    totals: Tensor,
) -> None:
    """Record the step. Without drafts, a request keeps one token or none."""
    chosen = slots.numpy()
    advanced = -rejected.numpy()
    if starts is not None:
        advanced += np.diff(starts.numpy()[: len(chosen) + 1])
    live = chosen >= 0
    done.numpy()[chosen[live]] += advanced[live]
    live &= kept.numpy() > 0
    chosen, tokens = chosen[live], sampled.numpy()[live, 0]
    history.numpy()[chosen, totals.numpy()[chosen]] = last.view(-1).numpy()[chosen] = tokens
    totals.numpy()[chosen] += 1
    if counts is not None:
        counts.numpy()[chosen, tokens] += 1


@operator
def get_prompt_logprobs_token_ids_cpu(
    tokens: int, starts: Tensor, slots: Tensor, done: Tensor, history: Tensor
) -> Tensor:
    """The token that follows each one, where the history has room for it."""
    owners, numbers = _tokens(slots, starts)
    places = np.minimum(done.numpy()[owners] + numbers + 1, history.shape[1] - 1)
    successors = torch.zeros(tokens, dtype=torch.int64)
    successors.numpy()[: len(owners)] = history.numpy()[owners, places]
    return successors
