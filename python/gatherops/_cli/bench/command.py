"""The command line of the benchmark."""

import argparse
import dataclasses
import importlib.util
import inspect
import itertools
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gatherops import _C, _kernels
from gatherops._cli import bench, info
from gatherops._cli.bench import (
    chart,
    gpu_cases,
    gpu_measure,
    harness,
    lidar,
    measure,
    report,
    simulation,
    sizes,
)
from gatherops._cli.bench.case import Case
from gatherops.lidar import read_scan

Offer = Callable[[Tensor | None, bool], list[Case]]


def all_cases(scan: Tensor | None = None, on_gpu: bool = False) -> list[Case]:
    """Those of each module here that has `cases`. One that works on a scan takes `points`."""
    if on_gpu:
        return gpu_cases.cases(scan)
    found: list[Case] = []
    for module in pkgutil.iter_modules(bench.__path__, f"{bench.__name__}."):
        cases = getattr(importlib.import_module(module.name), "cases", None)
        if cases is not None and cases is not gpu_cases.cases:
            found += cases(scan) if "points" in inspect.signature(cases).parameters else cases()
    return found


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    return int(text)


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"must be a file in a writable folder, got {text!r}")
    return path


def _chart(text: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("must be drawn by matplotlib, which is not installed")
    return _writable(text)


def _scan(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Tensor | None:
    if options.scan is None:
        if options.columns is not None:
            parser.error("argument --columns: must come with --scan")
        return None
    try:
        points = read_scan(options.scan, options.columns)
    except (OSError, ValueError) as error:
        parser.error(f"argument --scan: {error}")
    if len(lidar.voxels_of(points)[0]) < 2:
        parser.error(
            f"argument --scan: must have points within 54 m, got too few in {options.scan}"
        )
    return points


def _kernel_names(text: str) -> list[str]:
    if text == "all":
        # The references take minutes on these cases.
        kernels = _kernels.listed(_C.available_backends()[0])
        return [kernel.name for kernel in kernels if not kernel.name.endswith("_reference")]
    try:
        return _C.kernels_named(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("it ")) from None


def configure(parser: argparse.ArgumentParser, offer: Offer | None = None) -> None:
    """Add the benchmark's options. `offer` gives the cases, in place of `all_cases`."""
    add = parser.add_argument
    add("patterns", nargs="*", help="run the cases whose name contains one of these")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where to run (default cpu)")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--all", action="store_true", help="also run the slow cases that match")
    add("--peers", nargs="*", metavar="NAME", help="time only these columns, or 'all' of them")
    add(
        "--kernels",
        nargs="+",
        default=[],
        type=_kernel_names,
        metavar="NAME",
        help="also time these kernels, or 'all' but the references, wherever they apply",
    )
    add("--rounds", type=_positive, default=7, help="turns for each contender (default 7)")
    add("--threads", type=_positive, help="threads for every contender (default: torch's)")
    add(
        "--small", action="store_true", help="shrink the cases, to rehearse; the times mean nothing"
    )
    add(
        "--simulate",
        nargs="+",
        type=_positive,
        metavar="THREADS",
        help="in place of timing, predict upper bounds on our speed-up with so many cores",
    )
    add("--regions", action="store_true", help="with --simulate, list the last count's loops")
    add("--memory", action="store_true", help="also measure peak extra memory")
    add("--scan", type=Path, metavar="FILE", help="a .bin, .npy, .pcd or .ply (default: simulated)")
    parser.add_argument(
        "--columns",
        type=int,
        metavar="N",
        help="the numbers for each point in a scan without a header: 4 for KITTI, 5 for nuScenes",
    )
    add("--json", type=_writable, metavar="FILE", help="also write the figures to this file")
    add("--chart", type=_chart, metavar="FILE", help="also draw the speed-ups, as an SVG")

    def run(options: argparse.Namespace) -> int:
        _check_simulation(parser, options)
        return _run(options, offer or all_cases, _scan(parser, options))

    parser.set_defaults(run=run)


def _check_simulation(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not options.simulate:
        if options.regions:
            parser.error("argument --regions: must come with --simulate")
        return
    for name in ("device", "peers", "kernels", "threads", "memory", "json", "chart"):
        if getattr(options, name) != parser.get_default(name):
            parser.error(f"argument --simulate: must not come with --{name}")


def _progress(prefix: str, step: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{prefix}{step}", end="", file=sys.stderr, flush=True)
    elif step:
        print(prefix + step, file=sys.stderr, flush=True)


def _write_whole(path: Path, text: str) -> None:
    partial_file = path.with_name(path.name + ".partial")
    partial_file.write_text(text)
    partial_file.replace(path)


def _record(
    path: Path | None,
    machine: dict[str, Any],
    limits: measure.Limits,
    results: list[harness.Result],
) -> None:
    """Hold the results to these limits, and write them to the file if there is one."""
    for result in results:
        result.floor_seconds = limits.floor_seconds(result.flops, result.bytes)
    if path:
        figures = {
            "machine": machine | dataclasses.asdict(limits),
            "cases": [dataclasses.asdict(result) for result in results],
        }
        _write_whole(path, json.dumps(figures, indent=2) + "\n")


def _simulate(cases: list[Case], options: argparse.Namespace) -> int:
    """Malloc stays as users have it, so page faults count."""
    torch.set_num_threads(1)
    predictions = {}
    for n, case in enumerate(cases, start=1):
        _progress(f"[{n}/{len(cases)}] ", case.name)
        call = case.build().ours
        predictions[case.name] = [
            simulation.predict(call, threads, options.rounds)
            for threads in dict.fromkeys([1, *options.simulate])
        ]
    _progress("", "")
    machine = info.describe()
    print(
        f"{machine['processor']}, {machine['back end']}, torch {machine['torch']}\n"
        "Simulated upper bounds: bandwidth, NUMA and all time outside gatherops are left out.\n"
        "work: the time of all threads, as a multiple of that on one.\n\n"
        f"{report.scaling(predictions)}"
    )
    status = 0
    for name, each in predictions.items():
        if options.regions:
            print(f"\n{report.loops(name, each[-1])}")
        if len({prediction.checksum for prediction in each}) > 1:
            print(f"{name} DISAGREES with itself between thread counts")
            status = 1
    return status


def _run(options: argparse.Namespace, offer: Offer, scan: Tensor | None) -> int:
    patterns = options.patterns or [""]
    on_gpu = options.device == "cuda"
    sizes.set_small(options.small)
    offered = offer(scan, on_gpu)
    cases = [case for case in offered if any(part in case.name for part in patterns)]
    if not (options.list or options.all):
        cases = [case for case in cases if case.by_default or case.name in patterns]
    if not cases:
        print(
            f"no case matches {' or '.join(patterns)}; see --list, and give --all for slow cases. "
            "Whole models and other runtimes are in a checkout's `python -m benchmarks`",
            file=sys.stderr,
        )
        return 2
    if options.list:
        print("\n".join(case.name for case in cases))
        return 0
    if options.simulate:
        return _simulate(cases, options)

    if on_gpu:
        if refusal := _C.cuda_refusal():
            print(f"cannot run on cuda: {refusal}", file=sys.stderr)
            return 2
        gpu_measure.use_a_side_stream()
    measure_limits = gpu_measure.measure_limits if on_gpu else measure.measure_limits
    if options.threads:
        torch.set_num_threads(options.threads)
    keeps_memory = measure.keep_freed_memory()
    _progress("", "measuring the machine")
    before = measure_limits(options.rounds)
    kernels = list(dict.fromkeys(itertools.chain(*options.kernels)))
    settings = harness.Settings(
        options.rounds, options.peers, options.memory, options.device, kernels
    )
    machine = info.describe()
    results = []
    for n, case in enumerate(cases, start=1):
        progress = partial(_progress, f"[{n}/{len(cases)}] {case.name}: ")
        results.append(harness.run_case(case, settings, progress))
        # A run that is cut short keeps what it has measured.
        _record(options.json, machine, before, results)
    # A virtual machine can run at half speed for some seconds, which would flatter every share.
    after = measure_limits(options.rounds)
    limits = measure.Limits(*map(max, dataclasses.astuple(before), dataclasses.astuple(after)))
    _record(options.json, machine, limits, results)
    _progress("", "")

    processor = f"{machine['processor']}, {machine['threads']} threads, {machine['back end']}"
    where = f"{machine['cuda'] if on_gpu else processor}, torch {machine['torch']}"
    print(
        f"{where}\n"
        f"{'cuBLAS' if on_gpu else 'FMA'} peak {limits.flops_per_second / 1e9:.0f} GFLOP/s, "
        f"read bandwidth {limits.bytes_per_second / 1e9:.1f} GB/s\n"
        "roofline: our speed as a percent of these limits. Other columns: multiples of our time.\n"
    )
    for _, group in itertools.groupby(results, key=lambda result: result.name.partition("/")[0]):
        of_one_operator = list(group)
        print(report.times(of_one_operator), end="\n\n")
        if options.memory:
            print(report.memory(of_one_operator), end="\n\n")
    met = {"all"} | {name for r in results for name in (*r.seconds, *r.skipped, *r.disagreed)}
    remarks = report.remarks(results)
    remarks += [
        f"no chosen case has a peer {name}" for name in options.peers or [] if name not in met
    ]
    remarks += [
        f"{name} applies to no chosen case"
        for names in options.kernels
        for name in names
        if len(names) == 1 and name not in met
    ]
    if not keeps_memory:
        remarks.append("this C library's malloc could not be tuned: times include page faults")
    for remark in remarks:
        print(remark)

    if options.chart:
        _write_whole(options.chart, chart.speed_ups(results, where))
    return 1 if any(result.disagreed for result in results) else 0
