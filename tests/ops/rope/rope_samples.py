"""The samples of rotary embedding and of its drop-ins."""

import torch

import attention_oracle
import gatherops
from gatherops.compat import vllm
from samples import Sample


def turned(q, k, cos, sin, interleaved):
    return [
        attention_oracle.rope_formula(x, cos, sin, interleaved) for x in (q, k) if x is not None
    ]


def turned_by_rows(q, k, positions, table, interleaved):
    return turned(q, k, *table[positions.long()].tensor_split(2, dim=-1), interleaved)


def table_of(max_positions, rotary_dim, base, scale, inv_freq=None):
    pairs = torch.arange(0, rotary_dim, 2).double()
    frequencies = float(base) ** (-pairs / rotary_dim) if inv_freq is None else inv_freq
    angles = torch.arange(max_positions)[:, None] * torch.as_tensor(frequencies).double()
    return torch.cat([angles.cos(), angles.sin()], dim=1) * float(scale)


def samples():
    heads = {"q": torch.randn(5, 3, 8), "k": torch.randn(5, 1, 8)}
    rows = {"positions": torch.tensor([0, 8, 3, 3, 1]), "table": torch.randn(9, 6)}
    angles = {"cos": torch.randn(5, 4), "sin": torch.randn(5, 4)}
    sizes = {"max_positions": 7, "rotary_dim": 6, "base": 100.0, "scale": 0.5}

    def as_vllm(q, k, positions, table, head_size):
        vllm.rotary_embedding(positions, q, k, head_size, table, True)
        return q, k

    def vllm_meaning(q, k, positions, table, head_size):
        given = [x for x in (q, k) if x is not None]
        q, k, *_ = *(x.reshape(*positions.shape, -1, head_size) for x in given), None
        results = turned_by_rows(q, k, positions, table, False)
        return [result.reshape(x.shape) for result, x in zip(results, given, strict=True)]

    return {
        "rope": Sample(
            gatherops.rope,
            turned_by_rows,
            heads | rows | {"interleaved": False},
            differentiable=("q", "k", "table"),
        ),
        "rope_": Sample(gatherops.rope_, turned_by_rows, heads | rows | {"interleaved": True}),
        "apply_rope": Sample(
            gatherops.apply_rope,
            turned,
            heads | angles | {"interleaved": False},
            differentiable=("q", "k", "cos", "sin"),
        ),
        "rope_table": Sample(gatherops.rope_table, table_of, sizes),
        "rope_table frequencies": Sample(
            gatherops.rope_table,
            table_of,
            sizes | {"inv_freq": torch.rand(3)},
            differentiable=("inv_freq",),
        ),
        "rotary_embedding": Sample(
            as_vllm,
            vllm_meaning,
            {name: x.flatten(1) for name, x in heads.items()} | rows | {"head_size": 8},
        ),
    }
