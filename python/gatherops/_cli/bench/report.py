"""Results as Markdown tables."""

from collections.abc import Mapping, Sequence

from gatherops._cli.bench.harness import OURS, Result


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
