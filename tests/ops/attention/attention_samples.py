"""The samples of attention and of its drop-ins."""

import itertools

import torch

import attention_oracle
import gatherops
from gatherops.compat import _flash_attn
from samples import Sample


def attend(q, k, v, out=None, **options):
    """Lists of sequences."""
    options["causal"] = bool(options.get("causal"))
    options |= {name: float(options[name]) for name in ("scale", "softcap") if options.get(name)}
    if torch.is_tensor(offsets := options.get("q_offset")):
        options["q_offset"] = offsets.long().expand(len(q))
    if options.get("mask") is not None:
        keys = max([*map(len, k), *options["mask"].shape[-1:]])
        options["mask"] = options["mask"].expand(sum(map(len, q)), q[0].shape[1], keys)
    return attention_oracle.Batch(
        q, k, v, {n: x for n, x in options.items() if x is not None}
    ).expected()[0]


def dense(q, k, v, mask=None, **options):
    if mask is not None:
        mask = mask.expand(len(q), q.shape[2], q.shape[1], k.shape[1]).transpose(1, 2).flatten(0, 1)
    return attend(list(q), list(k), list(v), mask=mask, **options).unflatten(0, q.shape[:2])


def cut(tokens, ends):
    return [tokens[begin:end] for begin, end in itertools.pairwise(ends.tolist())]


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    return attend(cut(q, cu_seqlens_q), cut(k, cu_seqlens_k), cut(v, cu_seqlens_k), **options)


def by_head(scale):
    return torch.as_tensor(1 if scale is None else scale, dtype=torch.float64).reshape(-1, 1)


def paged(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q=None, **options):
    k_cache = k_cache * by_head(options.pop("k_scale", None))
    v_cache = v_cache * by_head(options.pop("v_scale", None))

    def read(cache):
        # An entry that is never read may be anything.
        rows = zip(block_table.clamp(0, len(cache) - 1), kv_lens, strict=True)
        return [cache[blocks].flatten(0, 1)[:length] for blocks, length in rows]

    ends = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    return attend(cut(q, ends), read(k_cache), read(v_cache), **options)


def written(k, v, k_cache, v_cache, slots, k_scale=None, v_scale=None):
    k, v = k / by_head(k_scale), v / by_head(v_scale)
    for token, slot in enumerate(slots.tolist()):
        for tokens, cache in ((k, k_cache), (v, v_cache)) if slot >= 0 else ():
            cache[divmod(slot, cache.shape[1])] = tokens[token]
    return k_cache, v_cache


def written_with_scales(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    scales = [x.abs().amax(-1, keepdim=True) / 127 for x in (k, v)]
    written((k / scales[0]).round(), (v / scales[1]).round(), k_cache, v_cache, slots)
    written(*scales, k_scale[..., None], v_scale[..., None], slots)
    return k_cache, v_cache, k_scale, v_scale


def merged(out_a, lse_a, out_b, lse_b):
    lse = lse_a.logaddexp(lse_b)
    return (lse_a - lse).exp()[..., None] * out_a + (lse_b - lse).exp()[..., None] * out_b, lse


def from_flash(window_size=(-1, -1), softmax_scale=None, softcap=0, **rest):
    window = [None if side < 0 else side for side in window_size]
    cap = None if softcap is None or softcap <= 0 else softcap
    return rest | {"window": window, "scale": softmax_scale, "softcap": cap}


def flash_packed(q, **given):
    """Rows past the last offset give zeros."""
    output = packed(q=q, **from_flash(**given))
    return torch.cat([output, output.new_zeros(len(q) - len(output), *output.shape[1:])])


def appended(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, block_table):
    table = torch.arange(len(q))[:, None] if block_table is None else block_table
    page = k_cache.shape[1]
    starts = torch.as_tensor(cache_seqlens).long().expand(len(q))[:, None]
    at = starts + torch.arange(k.shape[1])
    q, k = (
        attention_oracle.rope_formula(x, rotary_cos[positions], rotary_sin[positions], True)
        for x, positions in ((q, starts), (k, at))
    )
    slots = table.long().gather(1, at // page) * page + at % page
    written(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())
    ends = torch.arange(len(q) + 1) * q.shape[1]
    out = paged(q.flatten(0, 1), k_cache, v_cache, table, starts[:, 0] + k.shape[1], ends)
    return out.unflatten(0, q.shape[:2]), k_cache, v_cache


def samples():
    def draw(**shapes):
        return {name: torch.randn(shape) for name, shape in shapes.items()}

    batch = draw(q=(2, 3, 4, 8), k=(2, 5, 2, 8), v=(2, 5, 2, 8))
    ends = {"cu_seqlens_q": torch.tensor([0, 1, 6]), "cu_seqlens_k": torch.tensor([0, 4, 10])}
    tokens = {name: x.flatten(0, 1) for name, x in batch.items()} | ends
    caches = draw(k_cache=(5, 4, 2, 8), v_cache=(5, 4, 2, 8))
    table = {"block_table": torch.tensor([[3, 0], [1, 4]])}
    pages = caches | table | {"kv_lens": torch.tensor([3, 7]), "cu_seqlens_q": ends["cu_seqlens_q"]}
    options = {"causal": True, "window": (3, None), "scale": 0.3, "softcap": 4.0}
    options |= {"q_offset": torch.tensor([1, 2])} | draw(alibi_slopes=(4,), sinks=(4,))
    scales = {"k_scale": 0.5, "v_scale": torch.tensor([0.25, 3.0])}
    packed_options = options | draw(mask=(6, 1, 8), out=(6, 4, 8))
    flash = {"causal": True, "window_size": (3, -1), "softmax_scale": 0.3, "softcap": 4.0}
    append = draw(q=(2, 2, 4, 8)) | caches | draw(k=(2, 2, 2, 8), v=(2, 2, 2, 8))
    append |= draw(rotary_cos=(9, 3), rotary_sin=(9, 3)) | {"cache_seqlens": torch.tensor([1, 5])}

    def with_caches(function):
        return lambda **given: (function(**given), given["k_cache"], given["v_cache"])

    return {
        "attention": Sample(
            gatherops.attention,
            dense,
            batch
            | options
            | {"q_offset": 2, "mask": torch.rand(3, 5) > 0.2}
            | draw(out=(2, 3, 4, 8)),
            differentiable=("q", "k", "v", "sinks"),
        ),
        "varlen_attention": Sample(
            gatherops.varlen_attention,
            packed,
            tokens | packed_options,
            differentiable=("q", "k", "v", "sinks"),
        ),
        "paged_attention": Sample(
            gatherops.paged_attention, paged, {"q": tokens["q"]} | pages | packed_options | scales
        ),
        "write_kv_cache": Sample(
            with_caches(gatherops.write_kv_cache),
            written,
            draw(k=(3, 2, 8), v=(3, 2, 8)) | caches | {"slots": torch.tensor([19, -1, 2])} | scales,
        ),
        "write_kv_cache_and_scales": Sample(
            lambda **given: (
                *with_caches(gatherops.write_kv_cache)(**given),
                given["k_scale"],
                given["v_scale"],
            ),
            written_with_scales,
            draw(k=(3, 2, 8), v=(3, 2, 8), k_scale=(5, 4, 2), v_scale=(5, 4, 2))
            | {name: torch.zeros(5, 4, 2, 8, dtype=torch.int8) for name in caches}
            | {"slots": torch.tensor([19, -1, 2])},
        ),
        "merge_attention": Sample(
            gatherops.merge_attention,
            merged,
            draw(out_a=(3, 2, 5), lse_a=(3, 2), out_b=(3, 2, 5), lse_b=(3, 2)),
            differentiable=("out_a", "lse_a", "out_b", "lse_b"),
        ),
        "flash_attn_func": Sample(
            _flash_attn.flash_attn_func, lambda **given: dense(**from_flash(**given)), batch | flash
        ),
        "flash_attn_varlen_func": Sample(
            lambda **given: _flash_attn.flash_attn_varlen_func(
                **given, max_seqlen_q=5, max_seqlen_k=6
            ),
            flash_packed,
            tokens | flash,
        ),
        "flash_attn_with_kvcache": Sample(
            with_caches(_flash_attn.flash_attn_with_kvcache), appended, append | table
        ),
    }
