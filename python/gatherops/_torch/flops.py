"""Gives each op's formula to `FlopCounterMode`."""

from functools import partial
from typing import Any

import wrapt

from gatherops._torch.op import ALL_OPS, Op


def register() -> None:
    """Add the formulas when the counter is imported."""
    wrapt.register_post_import_hook(_register_formulas, "torch.utils.flop_counter")


def _count(op: Op[Any, Any], *inputs: Any, **_: Any) -> Any:
    return op.flops(op.signature.unflatten(inputs)) if op.flops else 0


def _register_formulas(flop_counter: Any) -> None:
    for op in ALL_OPS:
        if op.flops is not None:
            add = flop_counter.register_flop_formula(op.overload.overloadpacket, get_raw=True)
            add(partial(_count, op))
