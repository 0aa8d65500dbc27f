"""The races' outcomes, as a table and a chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.racing import OURS, Outcome

HEADER = ("Work", "Ours, s", "Fastest peer", "Its time, s", "Ratio", "Aim", "Our quality")
BLUE, ORANGE = "#0072B2", "#E69F00"


def row(outcome: Outcome) -> list[str]:
    """Return the cells after the race's name."""
    if outcome.target < 1:
        ratio, aim = f"{1 / outcome.ratio:.2f}× its time", f"at most {1 / outcome.target:.2g}×"
    elif outcome.ratio < 1:
        ratio, aim = f"**{1 / outcome.ratio:.2f}× slower**", f"{outcome.target:g}×"
    else:
        ratio, aim = f"{outcome.ratio:.1f}× faster", f"{outcome.target:g}×"
    return [
        f"{outcome.seconds[OURS]:.3g}",
        outcome.peer,
        f"{outcome.seconds[outcome.peer]:.3g}",
        ratio,
        tables.aim(aim, outcome.met),
        "; ".join(filter(None, [_quality(outcome), outcome.note])),
    ]


def _quality(outcome: Outcome) -> str:
    if outcome.rule is None:
        return ""
    ours, theirs = outcome.quality[OURS], outcome.quality[outcome.peer]
    if outcome.rule.bound is not None:
        said = f"error {ours:.1g}, the peer's {theirs:.1g}"
    elif abs(ours / theirs - 1) < 2e-6:
        said = "same objective"
    else:
        said = f"objective {ours / theirs - 1:+.4%}"
    return said if outcome.good_enough else f"**{said}**"


def times_faster(cell: str) -> float:
    """A row's stated ratio. Dividing its rounded times could give another last digit."""
    factor, sense = cell.strip("*").split("× ")
    return float(factor) if sense == "faster" else 1 / float(factor)


def chart(rows: Sequence[Sequence[str]], path: Path) -> None:
    """Draw the races against other tools, which leaves out those against a floor."""
    rows = [row for row in rows if not row[5].startswith("at most")]
    if not rows:
        return
    figure = Figure(figsize=(9, 1 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [f"{row[0]} ({row[2]})" for row in rows]
    ratios = [times_faster(row[4]) for row in rows]
    colours = [ORANGE if "missed" in row[5] else BLUE for row in rows]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=2, fontsize=8)
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("The peer's time over ours (orange: short of the aim)")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(labelsize=8)
    axes.margins(x=0.1)
    figure.savefig(path, dpi=100)
