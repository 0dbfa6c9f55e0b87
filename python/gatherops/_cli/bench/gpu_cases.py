"""Benchmark cases for a GPU: the same builders as on the CPU, at its sizes and with its peers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gatherops._cli.bench import (
    attention,
    attention_training,
    boxes,
    deform_attn,
    fused_deform_attn,
    lookup,
    points,
    rope,
    sparse,
)
from gatherops._cli.bench.case import Call, Case, Contender, Work
from gatherops._cli.bench.deform_attn_workloads import WORKLOADS, Workload

# The batch and queries of the best published times, on a small and a large pyramid.
_DEFORM = (
    Workload("batch-4-small", ((64, 64), (32, 32), (16, 16), (8, 8)), 300, "box", batch=4),
    replace(WORKLOADS[1], name="batch-4-detr", batch=4),
    *(w for w in WORKLOADS if w.name in ("detr-encoder", "d-fine", "bevformer-spatial")),
)
_HEADLINES = (
    "detr-encoder",
    "batch-4-detr",
    "prefill-16384/bfloat16",
    "decode-64x4096",
    "16384-tokens/bfloat16",
    "sparse_network/second",
)
_TORCH_PEERS = ("eager", "index_add_", "scatter_reduce_", "index_select", "torch.unique")
_HALVES = ("bfloat16",)
_ATTENTION = (
    attention.Workload("prefill-16384", ((16384, 16384),), dtypes=("bfloat16", "float16")),
    attention.Workload("prefill-16384-d64", ((16384, 16384),), channels=64, dtypes=_HALVES),
    attention.Workload("prefill-2048", ((2048, 2048),), dtypes=("bfloat16", "float32")),
    attention.Workload("decode-64x4096", ((1, 4096),) * 64, paged=True, dtypes=_HALVES),
    *(
        replace(workload, dtypes=_HALVES)
        for workload in attention.WORKLOADS
        if workload.paged or workload.left is not None
    ),
)


def _within(
    setting: Callable[[], AbstractContextManager[object]], prepare: Callable[[], Call]
) -> Call:
    call = prepare()

    def run() -> Sequence[Tensor]:
        with setting():
            return call()

    return run


@contextmanager
def _deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _only(work: Work, *names: str) -> list[Contender]:
    return [contender for contender in work.contenders if contender.name in names]


def _deform(workload: Workload, backward: bool) -> Work:
    work = deform_attn.build(workload, backward)
    contenders = _only(work, "bfloat16", "float16", "grid_sample")
    if backward:
        repeatable = partial(_within, _deterministic, lambda: work.ours)
        contenders.append(Contender("deterministic", repeatable, ours=True))
    return replace(work, contenders=contenders)


def _beside_each_sdpa(work: Work) -> Work:
    (sdpa,) = _only(work, "sdpa")
    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    contenders = [
        replace(sdpa, name=name, prepare=partial(_within, partial(sdpa_kernel, one), sdpa.prepare))
        for name, one in backends.items()
    ]
    return replace(work, contenders=contenders)


def _attention(workload: attention.Workload, dtype: str) -> Work:
    work = attention.build(workload, dtype)
    if workload.uniform and workload.left is None and dtype != "float32":
        return _beside_each_sdpa(work)
    return replace(work, contenders=_only(work, "sdpa", "no window"))


def _attention_training(case: Case) -> Work:
    work = without_graphs(case.build, "sdpa")
    return work if case.name.endswith("float32") else _beside_each_sdpa(work)


def _rope(tokens: int, dtype: str) -> Work:
    work = rope.build(tokens, dtype)

    def copy() -> Call:
        source = torch.cat([tensor.flatten() for tensor in work.ours()])
        return partial(lambda to: [to.copy_(source)], torch.empty_like(source))

    return replace(
        work, contenders=[*_only(work, "eager"), Contender("copy", copy, tolerance=None)]
    )


def without_graphs(build: Callable[[], Work], *names: str) -> Work:
    """Building a map waits for the device, and autograd is not captured."""
    work = build()
    return replace(work, contenders=_only(work, *names), capturable=False)


def cases(scan: torch.Tensor | None) -> list[Case]:
    """The most telling first. They must be built with the GPU as torch's default device."""
    return sorted(_cases(scan), key=lambda case: not any(x in case.name for x in _HEADLINES))


def _cases(scan: torch.Tensor | None) -> Iterator[Case]:
    for backward, passes in ((False, "forward"), (True, "training")):
        for workload in _DEFORM:
            yield Case(
                f"deform_attn/{workload.name}/{passes}", partial(_deform, workload, backward)
            )
    yield from fused_deform_attn.cases()
    for sizes in _ATTENTION:
        for dtype in sizes.dtypes:
            yield Case(f"attention/{sizes.name}/{dtype}", partial(_attention, sizes, dtype))
    for case in attention_training.cases():
        yield Case(case.name, partial(_attention_training, case))
    for tokens, dtype in ((16384, "bfloat16"), (16384, "float32"), (1, "bfloat16")):
        yield Case(f"rope/{tokens}-tokens/{dtype}", partial(_rope, tokens, dtype))
    for case in sparse.cases(scan, "float16"):
        if not case.name.startswith("sparse_conv"):
            case = Case(case.name, partial(without_graphs, case.build, "searchsorted"))
        yield case
    for case in (*lookup.cases(scan), *boxes.cases(scan), *points.cases(scan)):
        yield Case(case.name, partial(without_graphs, case.build, *_TORCH_PEERS))
