"""`python -m benchmarks`: `gatherops bench`, with other runtimes and whole models too."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from benchmarks import attention_runtimes, exported, models, runtimes, sdpa_models, sparse_backbones
from gatherops._cli.bench import attention, command, gpu_cases
from gatherops._cli.bench.case import Case, Formula, Work


def _with_runtimes(build: Callable[[], Work]) -> Work:
    work = build()
    if isinstance(work.problem, Formula):
        peers = runtimes.contenders(work.problem.function, work.problem.inputs)
    elif isinstance(work.problem, attention.Problem):
        peers = attention_runtimes.contenders(work.problem)
    else:
        return work
    return replace(work, contenders=[*work.contenders, *peers])


def _on_a_gpu(case: Case, peer: str) -> Case:
    return Case(case.name, partial(gpu_cases.without_graphs, case.build, peer))


def all_cases(scan: Tensor | None = None, on_gpu: bool = False) -> list[Case]:
    """The operators' cases, and whole models."""
    operators = command.all_cases(scan, on_gpu)
    if on_gpu:
        whole = (x for x in models.cases() if x.name.endswith(("bfloat16", "inference")))
        return [
            *operators,
            *(_on_a_gpu(case, "searchsorted") for case in sparse_backbones.cases(scan, "float16")),
            *(_on_a_gpu(case, "stock") for case in whole),
        ]
    operators = [replace(case, build=partial(_with_runtimes, case.build)) for case in operators]
    return [
        *operators,
        *sparse_backbones.cases(scan),
        *models.cases(),
        *sdpa_models.cases(),
        *exported.cases(),
    ]


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    command.configure(parser, all_cases)
    options = parser.parse_args(arguments)
    return int(options.run(options))


if __name__ == "__main__":
    sys.exit(main())
