"""Defines the operators that vLLM's compiled CPU module would, in `torch.ops._C`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gatherops.compat.vllm import rotary_embedding

Function = TypeVar("Function", bound=Callable[..., Any])
_library = torch.library.Library("_C", "FRAGMENT")


def operator(function: Function) -> Function:
    """Define an operator with the function's name and annotations."""
    schema = torch.library.infer_schema(function, mutates_args=(), op_name=function.__name__)
    _library.define(schema)
    _library.impl(function.__name__, function, "CompositeExplicitAutograd")
    return function


@operator
def init_cpu_memory_env(nodes: list[int]) -> None:
    """Binding memory to a NUMA node is left to numactl."""


_library.define(
    "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox, int rope_dim_offset=0, bool inverse=False) -> ()"
)
_library.impl("rotary_embedding", rotary_embedding, "CPU")

# Three activation layers look these up when they are built, and never call them on a CPU.
for _name in ("gelu_new", "gelu_fast", "gelu_quick"):
    _library.define(f"{_name}(Tensor(a!) out, Tensor x) -> ()")
