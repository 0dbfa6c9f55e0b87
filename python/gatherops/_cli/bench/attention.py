"""Benchmark cases and peers for attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import gatherops
from gatherops._cli.bench.case import DTYPES, TOLERANCES, Call, Case, Contender, Work
from gatherops._cli.bench.sizes import sized

_PAGE = 16
# The dtype, and whether each token has its own scales.
_EIGHT_BITS = {
    "float8 cache": (torch.float8_e4m3fn, False),
    "int8 cache": (torch.int8, False),
    "int8 per token": (torch.int8, True),
}


@dataclass(frozen=True)
class Workload:
    """Causal attention for sequences given as (queries, keys)."""

    name: str
    sequences: tuple[tuple[int, int], ...]
    paged: bool = False
    heads: int = 32
    kv_heads: int = 8
    channels: int = 128
    left: int | None = None
    dtypes: tuple[str, ...] = tuple(DTYPES)

    @property
    def uniform(self) -> bool:
        """Whether the sequences are alike, so that they make a batch."""
        return len(set(self.sequences)) == 1

    def keys_seen(self, queries: int, keys: int) -> int:
        """Summed over one sequence's queries."""
        most = keys if self.left is None else self.left + 1
        return sum(min(position + 1, most) for position in range(keys - queries, keys))


_MIXED = ((512, 2048), (100, 100), *((1, 100 + 20 * n * n) for n in range(20)))

WORKLOADS = (
    Workload("prefill-2048", ((2048, 2048),)),
    Workload("prefill-2048-d64", ((2048, 2048),), channels=64),
    Workload("prompt-32", ((32, 32),)),
    Workload("prompts-8x128", ((128, 128),) * 8),
    Workload("window-512-of-8192", ((8192, 8192),), left=511, dtypes=("float32",)),
    Workload("decode-16x4096", ((1, 4096),) * 16, paged=True),
    Workload("decode-16x4096-d64", ((1, 4096),) * 16, paged=True, channels=64),
    Workload("decode-1x32768", ((1, 32768),), paged=True),
    Workload("decode-1x128", ((1, 128),), paged=True),
    Workload("decode-1x32768-mqa", ((1, 32768),), True, 8, 1, dtypes=("bfloat16",)),
    *(
        Workload(f"draft-{tokens}-4x4096", ((tokens, 4096),) * 4, paged=True, dtypes=("bfloat16",))
        for tokens in (4, 5, 6, 8)
    ),
    Workload("mixed", _MIXED, paged=True),
)
# For its memory. The peers are left out, as each call takes them minutes.
_LONG_PREFILL = Workload("prefill-32768", ((32768, 32768),), dtypes=("bfloat16",))


@dataclass(frozen=True)
class Inputs:
    """Packed queries, `[T, H, D]`, and K and V as `[Hkv, keys, D]` for each sequence."""

    q: Tensor
    k: Sequence[Tensor]
    v: Sequence[Tensor]


def _in_pages(sequences: Sequence[Tensor], table: Tensor) -> Tensor:
    kv_heads, _, channels = sequences[0].shape
    cache = sequences[0].new_zeros(table.numel(), _PAGE, kv_heads, channels)
    for blocks, sequence in zip(table, sequences, strict=True):
        keys = torch.arange(sequence.shape[1])
        cache[blocks[keys // _PAGE], keys % _PAGE] = sequence.transpose(0, 1)
    return cache


def _quantized(cache: Tensor, dtype: torch.dtype, per_token: bool) -> tuple[Tensor, Tensor]:
    """The cache in 8 bits, and the scale that takes each head's largest element to 127."""
    scale = cache.abs().amax(3 if per_token else (0, 1, 3)).float().clamp(min=1e-9) / 127
    scaled = cache / scale[..., None]
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale


def _ours(
    workload: Workload,
    inputs: Inputs,
    stored: tuple[torch.dtype, bool] | None = None,
    **options: Any,
) -> Call:
    options |= {"causal": True, "window": None if workload.left is None else (workload.left, None)}
    queries, keys = zip(*workload.sequences, strict=True)
    if not workload.paged:
        q = inputs.q.view(len(queries), -1, *inputs.q.shape[1:])
        k, v = (torch.stack(list(x)).transpose(1, 2).contiguous() for x in (inputs.k, inputs.v))
        return lambda: [gatherops.attention(q, k, v, **options).flatten(0, 1)]

    table = torch.randperm(len(keys) * -(-max(keys) // _PAGE)).view(len(keys), -1)
    k, v = _in_pages(inputs.k, table), _in_pages(inputs.v, table)
    if stored is not None:
        (k, options["k_scale"]), (v, options["v_scale"]) = (_quantized(x, *stored) for x in (k, v))
    lengths = torch.tensor(keys)
    offsets = None if set(queries) == {1} else torch.tensor([0, *accumulate(queries)])
    options["cu_seqlens_q"] = offsets
    return lambda: [gatherops.paged_attention(inputs.q, k, v, table, lengths, **options)]


@dataclass(frozen=True)
class Problem:
    """What another runtime needs to do a case's work."""

    workload: Workload
    inputs: Inputs
    tolerance: float


def explicit_mask(workload: Workload, queries: int, keys: int) -> Tensor | None:
    """None where a peer's own causal rule will do."""
    if queries == keys and workload.left is None:
        return None
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return mask if workload.left is None else mask.triu(keys - queries - workload.left)


def _sdpa_batch(workload: Workload, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """In its best form: heads folded into rows for decode, and no mask that it can do without."""
    batch, kv_heads, keys, channels = k.shape
    queries = len(q) // batch
    if queries == 1:
        folded = q.view(batch, kv_heads, -1, channels)
        return lambda: scaled_dot_product_attention(folded, k, v).view(q.shape)
    mask = explicit_mask(workload, queries, keys)
    by_head = q.view(batch, queries, -1, channels).transpose(1, 2)
    attend = partial(scaled_dot_product_attention, is_causal=mask is None, enable_gqa=True)
    return lambda: attend(by_head, k, v, mask).transpose(1, 2).reshape(q.shape)


def _flex_batch(workload: Workload, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """Compiled FlexAttention, which skips hidden blocks."""
    from torch.nn.attention import flex_attention as flex

    batch, _, keys, channels = k.shape
    queries = len(q) // batch
    reach = keys if workload.left is None else workload.left

    def seen(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query + keys - queries) & (key >= query + keys - queries - reach)

    blocks = flex.create_block_mask(seen, None, None, queries, keys, device="cpu")
    by_head = q.view(batch, queries, -1, channels).transpose(1, 2)
    torch.compiler.reset()
    attend = torch.compile(flex.flex_attention, dynamic=False)
    options: dict[str, Any] = {"block_mask": blocks, "enable_gqa": True}
    return lambda: attend(by_head, k, v, **options).transpose(1, 2).reshape(q.shape)


def peer_call(
    batch_call: Callable[..., Callable[[], Tensor]], workload: Workload, inputs: Inputs
) -> Call:
    """One call on contiguous K and V; or one for each sequence, which beats padding them."""
    if workload.uniform:
        call = batch_call(
            workload, inputs.q, torch.stack(list(inputs.k)), torch.stack(list(inputs.v))
        )
        return lambda: [call()]
    each_q = inputs.q.split([queries for queries, _ in workload.sequences])
    calls = [
        batch_call(workload, q, k[None], v[None])
        for q, k, v in zip(each_q, inputs.k, inputs.v, strict=True)
    ]
    return lambda: [torch.cat([call() for call in calls])]


def _our_settings(workload: Workload, inputs: Inputs, tolerance: float) -> Iterator[Contender]:
    """Ours with rounded weights, and from 8-bit caches."""
    if inputs.q.dtype != torch.bfloat16:
        return
    if any(queries > 1 for queries, _ in workload.sequences):
        prepare = partial(_ours, workload, inputs, precision="fast")
        yield Contender("fast", prepare, (), tolerance, ours=True)
    for name, stored in _EIGHT_BITS.items() if workload.paged else ():
        yield Contender(name, partial(_ours, workload, inputs, stored), (), 0.15, ours=True)


def build(workload: Workload, dtype_name: str) -> Work:
    """One case's inputs and peers."""
    sequences = workload.sequences[: sized(len(workload.sequences), 3)]
    workload = replace(
        workload,
        sequences=tuple(
            (sized(queries, 40), sized(keys, 40 if queries > 1 else 300))
            for queries, keys in sequences
        ),
        heads=sized(workload.heads, 4),
        kv_heads=sized(workload.kv_heads, 1),
        left=workload.left and sized(workload.left, 15),
    )
    torch.manual_seed(0)
    dtype, tolerance = DTYPES[dtype_name], 2 * TOLERANCES[dtype_name]
    tokens = sum(queries for queries, _ in workload.sequences)
    shapes = [(workload.kv_heads, keys, workload.channels) for _, keys in workload.sequences]
    inputs = Inputs(
        q=torch.randn(tokens, workload.heads, workload.channels).to(dtype),
        k=[torch.randn(shape).to(dtype) for shape in shapes],
        v=[torch.randn(shape).to(dtype) for shape in shapes],
    )

    contenders = [
        Contender("sdpa", partial(peer_call, _sdpa_batch, workload, inputs), (), tolerance)
    ]
    if workload.uniform and not workload.paged:
        prepare = partial(peer_call, _flex_batch, workload, inputs)
        contenders.append(Contender("compiled", prepare, (), tolerance, by_default=False))
    if workload.left is not None:
        prepare = partial(_ours, replace(workload, left=None), inputs)
        contenders.append(Contender("no window", prepare, tolerance=None))
    contenders += _our_settings(workload, inputs, tolerance)

    scores = workload.heads * sum(workload.keys_seen(*sizes) for sizes in workload.sequences)
    return Work(
        ours=_ours(workload, inputs),
        contenders=[] if workload is _LONG_PREFILL else contenders,
        flops=4 * scores * workload.channels,
        bytes=2 * inputs.q.nbytes + sum(x.nbytes for x in (*inputs.k, *inputs.v)),
        problem=None if workload is _LONG_PREFILL else Problem(workload, inputs, tolerance),
    )


def cases() -> Iterator[Case]:
    """Each workload in each of its dtypes."""
    for workload in (*WORKLOADS, _LONG_PREFILL):
        for dtype in workload.dtypes:
            name = f"attention/{workload.name}/{dtype}"
            yield Case(
                name, partial(build, workload, dtype), by_default=workload is not _LONG_PREFILL
            )
