"""Runs the C++ conformance suites on this machine."""

import argparse
import faulthandler
import itertools
import sys
from collections import Counter, defaultdict

import torch

from gatherops import _C, _kernels

_SECONDS_FOR_A_CASE = 120


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the check's options."""
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="check only this (default: all that run)"
    )
    parser.add_argument(
        "--every",
        type=int,
        choices=range(1, 100),
        default=1,
        metavar="N",
        help="run every Nth case",
    )
    operators = dict.fromkeys(operator for _, operator, *_ in _C.conformance_suites())
    parser.add_argument("--operator", choices=list(operators), help="check only this one")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=_SECONDS_FOR_A_CASE,
        metavar="SECONDS",
        help="fail if one case takes longer, as a deadlock would (default %(default)s)",
    )
    parser.set_defaults(run=lambda x: run(x.device, x.every, x.operator, x.time_limit))


def _hopper_follows_the_model() -> bool:
    """Compare the card's wgmma with the manual's rules, before a kernel relies on them."""
    kernels = _kernels.listed(_C.available_backends()[0])
    if not any(kernel.name == "flash_sm90" and kernel.can_run for kernel in kernels):
        return True
    differences = _C.probe_sm90()
    print(f"{'wgmma probe':<23} {'cuda':<10} {'FAILED' if differences else 'ok'}", flush=True)
    for difference in differences:
        print(difference)
    return not differences


def _run_case(suite: int, index: int, on_gpu: bool) -> list[tuple[str, float, str, set[str]]]:
    # On torch's default stream, a launch on the wrong one would go unnoticed.
    with torch.cuda.stream(torch.cuda.Stream() if on_gpu and torch.cuda.is_available() else None):
        return _C.run_conformance_case(suite, index, on_gpu)


def _report_kernels(devices: list[str], operator: str | None, runs: Counter[str]) -> list[str]:
    """Print how often each kernel ran, and return those that can run here and never did."""
    missed = []
    for kernel in _kernels.listed(_C.available_backends()[0]):
        if kernel.device not in devices or operator not in (None, kernel.operator):
            continue
        outcome = f"checked {runs[kernel.name]} times" if kernel.can_run else "cannot run here"
        print(f"{kernel.name:<33} {outcome}")
        if kernel.can_run and not runs[kernel.name]:
            missed.append(kernel.name)
    return missed


def run(
    device: str | None = None,
    every: int = 1,
    operator: str | None = None,
    time_limit: float = _SECONDS_FOR_A_CASE,
) -> int:
    """Print a line for each suite, back end and kernel, and return 1 if anything failed."""
    failures: list[str] = []
    runs: Counter[str] = Counter()
    total = 0
    refusal = _C.cuda_refusal()
    if device == "cuda" and refusal:
        print(f"cannot check cuda: {refusal}", file=sys.stderr)
        return 2
    devices = [device] if device else ["cpu"] if refusal else ["cpu", "cuda"]
    if "cuda" in devices and operator in (None, "attention") and not _hopper_follows_the_model():
        failures.append("the card differs from the model that the sm90 kernels were tested on")
        total += 1
    for suite, (name, owner, count, only_for_gpus) in enumerate(_C.conformance_suites()):
        if operator not in (None, owner):
            continue
        indices = range(0, count, every)
        cases = len(indices)
        verdicts = defaultdict(list)
        for index, chosen in itertools.product(indices, devices):
            if only_for_gpus and chosen == "cpu":
                continue
            # Only the end of the process stops a kernel that waits for ever.
            faulthandler.dump_traceback_later(time_limit, exit=True, file=sys.__stderr__ or 2)
            try:
                outcomes = _run_case(suite, index, chosen == "cuda")
            finally:
                faulthandler.cancel_dump_traceback_later()
            for backend, error, failure, kernels in outcomes:
                verdicts[backend].append((error, failure))
                runs.update(kernels)
        for backend, results in verdicts.items():
            failed = [failure for _, failure in results if failure]
            worst = max(error for error, _ in results)
            outcome = "FAILED" if failed else f"ok, worst error {worst:.0%} of the tolerance"
            print(f"{name:<23} {backend:<10} {cases - len(failed)}/{cases} {outcome}", flush=True)
            failures += [f"{name}: {failure}" for failure in failed]
            total += cases
    missed = _report_kernels(devices, operator, runs)
    for failure in failures:
        print(failure)
    if missed:
        print(f"no case reached {', '.join(missed)}")
    print(f"{total - len(failures)} passed, {len(failures)} failed")
    # A sample of the cases need not reach every kernel.
    return 1 if failures or (missed and every == 1) else 0
