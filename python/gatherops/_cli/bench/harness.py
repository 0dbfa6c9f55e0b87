"""Runs one case: checks that the contenders agree with us, then times and weighs them."""

import importlib.util
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from gatherops import _kernels
from gatherops._cli.bench import gpu_measure, measure
from gatherops._cli.bench.case import TOLERANCES, Call, Case, Contender, Work, on_one_thread

OURS = "gatherops"


@dataclass
class Result:
    """A case's figures by contender, ours first."""

    name: str
    flops: float
    bytes: float
    floor_seconds: float = 0
    seconds: dict[str, float] = field(default_factory=dict)
    peers: list[str] = field(default_factory=list)
    peak_bytes: dict[str, int | None] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    disagreed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    """How to run. `only` names the contenders to time; None takes the default ones.

    Each of `kernels` is a contender too, in the cases that it applies to.
    """

    rounds: int
    only: Collection[str] | None
    memory: bool
    device: str = "cpu"
    kernels: Sequence[str] = ()

    def wants(self, contender: Contender) -> bool:
        """Whether to run this contender."""
        if self.only is None:
            return contender.by_default
        return contender.name in self.only or "all" in self.only


def _tolerance(results: Sequence[Tensor]) -> float:
    names = {str(tensor.dtype).removeprefix("torch.") for tensor in results}
    return max(TOLERANCES.get(name, TOLERANCES["float32"]) for name in names)


def _disagreement(actual: Sequence[Tensor], ours: Sequence[Tensor], tolerance: float) -> str | None:
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in ours]:
        return "its results have other shapes"
    for index, (theirs, expected) in enumerate(zip(actual, ours, strict=True)):
        error = float(
            (theirs.float() - expected.float()).abs().max() / expected.float().abs().max()
        )
        if not error <= tolerance:
            return f"result {index} is off by {error:.1e} of its largest element"
    return None


def _named_kernels(
    case: Case, work: Work, names: Sequence[str], tolerance: float
) -> list[Contender]:
    applicable = _kernels.chosen_and_applicable(work.ours)[1] if names else set()

    def prepare(name: str) -> Call:
        # On inputs of its own, as ours may have worked in place.
        return partial(_kernels.preferring, name, case.build().ours)

    return [
        Contender(name, partial(prepare, name), tolerance=tolerance, ours=True)
        for name in names
        if name in applicable
    ]


def run_case(case: Case, settings: Settings, progress: Callable[[str], None]) -> Result:
    """Measure a case. A contender that is missing, fails or disagrees is noted and left out."""
    progress("making inputs")
    with torch.device(settings.device):
        work = case.build()
    result = Result(case.name, work.flops, work.bytes)
    ours = [tensor.clone() for tensor in work.ours()]  # It may work in place.
    calls: dict[str, Call] = {OURS: work.ours}
    alone = Contender(
        "1 thread", lambda: partial(on_one_thread, work.ours), tolerance=None, by_default=False
    )
    contenders = list(filter(settings.wants, (*work.contenders, alone)))
    contenders += _named_kernels(case, work, settings.kernels, _tolerance(ours))
    for contender in contenders:
        if missing := [name for name in contender.requires if not importlib.util.find_spec(name)]:
            result.skipped[contender.name] = f"{' and '.join(missing)} not installed"
            continue
        progress(f"checking {contender.name}")
        try:
            with torch.device(settings.device):
                call = contender.prepare()
            theirs = call()
        except Exception as error:  # A broken peer should not cost the whole run.
            result.skipped[contender.name] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        if contender.tolerance and (complaint := _disagreement(theirs, ours, contender.tolerance)):
            result.disagreed[contender.name] = complaint
        else:
            calls[contender.name] = call
            if contender.tolerance and not contender.ours:
                result.peers.append(contender.name)

    progress("timing")
    on_gpu = settings.device == "cuda"
    if on_gpu:
        result.seconds = gpu_measure.median_seconds(calls, settings.rounds, work.capturable)
    else:
        result.seconds = measure.median_seconds(calls, settings.rounds)
    if settings.memory:
        progress("measuring memory")
        weigh = gpu_measure.peak_extra_bytes if on_gpu else measure.peak_extra_bytes
        result.peak_bytes = {name: weigh(call) for name, call in calls.items()}
    return result
