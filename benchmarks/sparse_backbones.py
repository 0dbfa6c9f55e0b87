"""Benchmark cases for whole sparse networks, beside spconv."""

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import sparse_drop_ins, sparse_networks
from gatherops import sparse
from gatherops._cli.bench import lidar
from gatherops._cli.bench.case import DTYPES, Call, Case, Contender, Work, on_one_thread
from gatherops._cli.bench.lidar import load_scan
from gatherops._cli.bench.sparse import Scan
from gatherops.compat._spconv import pytorch as drop_in


def _real_spconv() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        spconv = importlib.import_module("spconv.pytorch")
    # Its CPU backward asks for a CUDA stream, and fails without one.
    spconv.ops.get_current_stream = lambda: 0
    return spconv


def _build_network(
    dtype_name: str, scan: Scan, network: Callable[[Any], torch.nn.Module], training: bool
) -> Work:
    torch.manual_seed(0)
    features, coords = lidar.voxels_of(scan())
    features = (features - features.mean(0)) / features.std(0)
    # Even sides, so that halving loses no site.
    grid = lidar.GRID if network is sparse_networks.second else (48, *lidar.GRID[1:])
    calibrated = network(drop_in)
    # With their first statistics, the norms would let the features shrink until float16 underflows.
    for module in calibrated.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 1.0
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        calibrated(drop_in.SparseConvTensor(features, coords, grid, 1))
    state, flops = calibrated.state_dict(), counter.get_total_flops()
    dtype = DTYPES[dtype_name]
    autocast = (
        nullcontext
        if dtype == torch.float32
        else partial(torch.autocast, coords.device.type, dtype)
    )

    def call(spconv: Any, scans: int = 1, fuse: bool = not training) -> Call:
        model = network(spconv).train(training)
        model.load_state_dict(state)
        # spconv's CPU kernels take neither a bias nor an activation in inference.
        if fuse and spconv is drop_in:
            model = sparse.fuse(model)
        batch = torch.cat([coords + torch.tensor([i, 0, 0, 0]).int() for i in range(scans)])
        inputs = features.repeat(scans, 1)

        def step() -> list[Tensor]:
            with torch.set_grad_enabled(training), autocast():
                output = model(spconv.SparseConvTensor(inputs, batch, grid, scans))
            if training:
                model.zero_grad()
                output.features.square().mean().backward()
            return [
                sparse_networks.sorted_features(output.replace_feature(output.features.detach()))
            ]

        return step

    def spconv() -> Call:
        step = call(_real_spconv())
        checked: list[Tensor] = []

        def check_once_on_one_thread() -> Sequence[Tensor]:
            """Its threads race, so its results are right only on one."""
            if checked:
                return step()
            checked.extend(on_one_thread(step))
            return checked

        return check_once_on_one_thread

    contenders = [
        Contender("spconv", spconv, requires=("spconv",)),
        Contender("10 scans", partial(call, drop_in, 10), tolerance=None, by_default=False),
    ]
    if not training:
        contenders.append(Contender("unfused", partial(call, drop_in, fuse=False), ours=True))
    return Work(call(drop_in), contenders, flops * (3 if training else 1), 0)


def cases(points: Tensor | None, dtype_name: str = "float32") -> Iterator[Case]:
    """With no points, the scan is simulated."""
    scan = cache(partial(load_scan, points))
    for mode in ("inference", "training"):
        build = partial(sparse_drop_ins.build, scan, mode == "training")
        yield Case(f"sparse_drop_ins/minkunet14/{mode}", build, by_default=False)
    for name, network in (
        ("second", sparse_networks.second),
        ("minkunet", sparse_networks.MinkUNet),
    ):
        for mode in ("inference", "training"):
            build = partial(_build_network, dtype_name, scan, network, mode == "training")
            yield Case(f"sparse_network/{name}/{mode}", build, by_default=name == "second")
