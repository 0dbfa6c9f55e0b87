"""Results as Markdown tables."""

from collections.abc import Mapping, Sequence

from gatherops._cli.bench.harness import OURS, Result
from gatherops._cli.bench.simulation import Prediction


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = (
        [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        for row in (rows[0], rule, *rows[1:])
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _ratio(figures: Mapping[str, float | None], name: str) -> str:
    theirs, ours = figures.get(name), figures.get(OURS)
    if theirs is None or not ours:
        return "-"
    return f"{theirs / ours:.2f}x" if theirs < 10 * ours else f"{theirs / ours:.1f}x"


def _others(results: Sequence[Result]) -> list[str]:
    return list({name: None for result in results for name in result.seconds if name != OURS})


def times(results: Sequence[Result]) -> str:
    """Our time, its percent of roofline, and every other time as a multiple of it."""
    others = _others(results)
    rows = [["case", "ms", "roofline", *others]]
    for result in results:
        ours = result.seconds[OURS]
        roofline = f"{result.floor_seconds / ours:.0%}" if result.floor_seconds else "-"
        figures = [f"{ours * 1e3:.4g}" if ours < 1 else f"{ours * 1e3:.0f}", roofline]
        rows.append([result.name, *figures, *(_ratio(result.seconds, name) for name in others)])
    return _table(rows)


def memory(results: Sequence[Result]) -> str:
    """Our peak extra memory, and every other peak as a multiple of it."""
    others = _others(results)
    rows = [["case", "MB", *others]]
    for result in results:
        ours = result.peak_bytes[OURS]
        figure = "-" if ours is None else f"{ours / 1e6:.1f}"
        rows.append([result.name, figure, *(_ratio(result.peak_bytes, name) for name in others)])
    return _table(rows)


def remarks(results: Sequence[Result]) -> list[str]:
    """Why contenders are missing from the tables."""
    skips = (f"skipped {name}: {why}" for r in results for name, why in r.skipped.items())
    wrong = (
        f"{name} DISAGREES on {r.name}: {how}" for r in results for name, how in r.disagreed.items()
    )
    return [*dict.fromkeys(skips), *wrong]


def scaling(cases: Mapping[str, Sequence[Prediction]]) -> str:
    """Each case's predictions, against its first, which is for one thread."""
    rows = [["case", "threads", "ms", "speed-up", "serial ms", "work", "regions", "scratch MB"]]
    for name, predictions in cases.items():
        alone = predictions[0].seconds
        for each in predictions:
            rows.append(
                [
                    name if each is predictions[0] else "",
                    str(each.threads),
                    f"{each.seconds * 1e3:.3f}",
                    f"{alone / each.seconds:.1f}x",
                    f"{each.serial * 1e3:.3f}",
                    f"{each.work / alone:.2f}x",
                    str(each.regions),
                    f"{each.scratch_bytes / 1e6:.1f}",
                ]
            )
    return _table(rows)


def loops(name: str, prediction: Prediction) -> str:
    """Where a prediction's time goes."""
    title = f"{name}, {prediction.threads} threads"
    rows = [[title, "regions", "tasks", "ms before", "makespan", "work"]]
    for where, loop in prediction.loops.items():
        figures = (f"{1e3 * seconds:.3f}" for seconds in (loop.before, loop.makespan, loop.work))
        rows.append([where, str(loop.regions), str(loop.tasks), *figures])
    return _table(rows)
