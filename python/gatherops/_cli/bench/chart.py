"""Results as a bar chart."""

import io
from collections.abc import Sequence

from gatherops._cli.bench.harness import OURS, Result


def speed_ups(results: Sequence[Result], caption: str) -> str:
    """An SVG with one bar for each case that has a peer: our speed over its fastest peer's."""
    import matplotlib
    from matplotlib.figure import Figure

    timed = [result for result in results if result.peers]
    operators = list(dict.fromkeys(result.name.partition("/")[0] for result in timed))
    figure = Figure(figsize=(8, 0.9 + 0.28 * len(timed)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(timed):
        peer = min(result.peers, key=result.seconds.__getitem__)
        ratio = result.seconds[peer] / result.seconds[OURS]
        colour = f"C{operators.index(result.name.partition('/')[0])}"
        bar = axes.barh(row, ratio, color=colour)
        axes.bar_label(bar, [f"{ratio:.1f}\N{MULTIPLICATION SIGN} {peer}"], padding=4, fontsize=9)
    axes.set_yticks(range(len(timed)), [result.name for result in timed], fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.5, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Speed over the fastest peer\n{caption}", fontsize=10)

    picture = io.StringIO()
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
