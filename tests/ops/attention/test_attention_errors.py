import pytest
import torch

import gatherops
from attention_oracle import make_batch, offsets

BATCH = make_batch([(2, 9), (3, 20)])
Q, K, V = (torch.cat(x) for x in (BATCH.q, BATCH.k, BATCH.v))
K_CACHE, V_CACHE, TABLE, LENGTHS = BATCH.pages(4)
GOOD = {
    "attention": {"q": Q[None], "k": K[None], "v": V[None]},
    "varlen_attention": {
        "q": Q,
        "k": K,
        "v": V,
        "cu_seqlens_q": offsets(BATCH.q),
        "cu_seqlens_k": offsets(BATCH.k),
    },
    "paged_attention": {
        "q": Q,
        "k_cache": K_CACHE,
        "v_cache": V_CACHE,
        "block_table": TABLE,
        "kv_lens": LENGTHS,
        "causal": True,
        "cu_seqlens_q": offsets(BATCH.q),
    },
    "write_kv_cache": {
        "k": K[:3],
        "v": V[:3],
        "k_cache": K_CACHE,
        "v_cache": V_CACHE,
        "slots": torch.arange(3),
    },
    "merge_attention": {"out_a": Q, "lse_a": Q[..., 0], "out_b": Q, "lse_b": Q[..., 0]},
}


def table_with(block):
    table = TABLE.clone()
    table[1, 4] = block
    return table


def ints(*values):
    return torch.tensor(values)


BAD = {
    "attention": [
        (TypeError, {"q": Q[None].half()}, "k must have the dtype of q, float16, got float32"),
        (TypeError, {"k": None}, "k must be a tensor"),
        (TypeError, {"mask": torch.ones(5, 29, dtype=torch.long)}, "mask must be bool .*got int64"),
        (TypeError, {"mask": torch.ones(5, 29, dtype=torch.uint8)}, "mask must .*got torch.uint8"),
        (TypeError, {"scale": "1"}, "scale must be a number"),
        (TypeError, {"causal": None}, "causal must be True or False"),
        (TypeError, {"q_offset": 1.5}, "q_offset must hold integers"),
        (TypeError, {"sinks": torch.ones(6, dtype=torch.long)}, "sinks must be float32"),
        (ValueError, {"q": Q}, r"q must have shape \[B, Sq, H, D\], got \[5, 6, 24\]"),
        (ValueError, {"q": Q[None, :, :5]}, "multiple of the 2 heads of k, got 5"),
        (ValueError, {"k": K[None, ..., :8]}, r"k must have shape .* got \[1, 29, 2, 8\]"),
        (ValueError, {"v": V[None, :7]}, r"v must have shape .* got \[1, 7, 2, 24\]"),
        (ValueError, {"v": V[None].to("meta")}, "v must be on the device of q"),
        (
            ValueError,
            {"mask": torch.ones(5, 28)},
            r"mask must broadcast to .*\[1, 6, 5, 29\], got \[5, 28\]",
        ),
        (ValueError, {"window": 4}, "window must be a pair"),
        (ValueError, {"window": (-1, -1)}, "window must have no negative side, got -1"),
        (ValueError, {"softcap": 0.0}, "softcap must be positive"),
        (ValueError, {"scale": float("nan")}, "scale must be finite"),
        (ValueError, {"q_offset": ints(1, 2)}, r"q_offset must broadcast to \[B\]"),
        (ValueError, {"q_offset": ints(2**63 - 1)}, "q_offset must be within.*for sequence 0"),
        (ValueError, {"alibi_slopes": torch.ones(2)}, "alibi_slopes must have shape"),
        (ValueError, {"sinks": torch.ones(1, 6)}, "sinks must have shape"),
        (ValueError, {"out": Q[None]}, "output must not overlap q"),
        (ValueError, {"out": torch.empty(5, 6, 24)}, "output must have shape"),
    ],
    "varlen_attention": [
        (TypeError, {"cu_seqlens_q": [0, 2, 5]}, "cu_seqlens_q must be a tensor, got list"),
        (
            ValueError,
            {"cu_seqlens_k": ints(0, 9, 8)},
            "must not decrease, got 9 to 8 for sequence 1",
        ),
        (
            ValueError,
            {"cu_seqlens_k": ints(0, 9, 30)},
            "within the 29 tokens, got 30 for sequence 1",
        ),
        (ValueError, {"cu_seqlens_k": ints(-1, 9, 29)}, "not be negative, got -1 for sequence 0"),
        (
            ValueError,
            {"cu_seqlens_k": ints(0, 29)},
            r"cu_seqlens_k must have shape \[B \+ 1\] = \[3\]",
        ),
        (
            ValueError,
            {"cu_seqlens_q": ints(0, 2, 4)},
            "run from 0 to the 5 tokens of q, got 0 to 4",
        ),
        (ValueError, {"mask": torch.ones(19)}, "mask must broadcast"),
    ],
    "paged_attention": [
        (TypeError, {"kv_lens": LENGTHS.float()}, "kv_lens must be int32 or int64"),
        (ValueError, {"block_table": table_with(-1)}, "got -1 for page 4 of sequence 1"),
        (
            ValueError,
            {"block_table": table_with(10)},
            "cache's 10 blocks, got 10 for page 4 of sequence 1",
        ),
        (ValueError, {"block_table": TABLE[:1]}, "block_table must have shape"),
        (ValueError, {"kv_lens": ints(9, 25)}, "6 pages of 4 hold, got 25 for sequence 1"),
        (ValueError, {"kv_lens": ints(-1, 20)}, "got -1 for sequence 0"),
        (ValueError, {"cu_seqlens_q": None}, "kv_lens must have shape .*without cu_seqlens_q"),
        (ValueError, {"cu_seqlens_q": ints(0, 4, 3)}, "got 4 to 3 for sequence 1"),
        (
            ValueError,
            {"k_cache": K_CACHE[:, :0], "v_cache": V_CACHE[:, :0]},
            "page size of at least 1",
        ),
    ],
    "write_kv_cache": [
        (TypeError, {"v": V[:3].half()}, "v_cache must have the dtype of v"),
        (ValueError, {"slots": ints(0, 1, 40)}, "below the cache's 40 slots, got 40 for token 2"),
        (ValueError, {"slots": ints(7, 1, 7)}, "must not repeat, got 7 for tokens 0 and 2"),
        (ValueError, {"slots": ints(0, 1)}, "slots must have shape"),
        (ValueError, {"v_cache": K_CACHE}, "v_cache must not overlap k_cache"),
        (ValueError, {"v_cache": V_CACHE[:5]}, "v_cache must have shape"),
        (RuntimeError, {"k": K[:3].clone().requires_grad_()}, "writing in place has no gradient"),
    ],
    "merge_attention": [
        (TypeError, {"lse_b": Q[..., 0].half()}, "lse_b must be float32, got float16"),
        (ValueError, {"out_b": Q[:2]}, "out_b must have shape"),
        (ValueError, {"lse_a": Q[..., 0].T}, "lse_a must have shape"),
    ],
}


@pytest.mark.parametrize(
    ("name", "error", "change", "message"),
    [(name, *case) for name, cases in BAD.items() for case in cases],
)
def test_bad_input_is_named_and_nothing_is_written(name, error, change, message):
    arguments = GOOD[name] | change
    if name in ("varlen_attention", "paged_attention"):
        arguments["out"] = torch.zeros_like(Q)
    watched = [x for x in arguments.values() if torch.is_tensor(x) and x.is_cpu]
    before = [x.clone() for x in watched]
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(gatherops, name)(**arguments)
    torch.testing.assert_close(watched, before, rtol=0, atol=0, equal_nan=True)


def test_the_paged_call_has_no_default_for_causal():
    with pytest.raises(TypeError, match="causal"):
        gatherops.paged_attention(Q, K_CACHE, V_CACHE, TABLE, LENGTHS)
