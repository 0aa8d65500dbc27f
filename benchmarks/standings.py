"""A race's outcome as a row of a table."""

from benchmarks.racing import OURS, Outcome

HEADER = ("Work", "Ours, s", "Fastest peer", "Its time, s", "Ours is", "Our quality")


def row(outcome: Outcome) -> list[str]:
    """Return the cells after the race's name. A loss, in time or in quality, is in bold."""
    if outcome.ratio < 1:
        ratio = f"**{1 / outcome.ratio:.2f}× slower**"
    else:
        ratio = f"{outcome.ratio:.1f}× faster"
    return [
        f"{outcome.seconds[OURS]:.3g}",
        outcome.peer,
        f"{outcome.seconds[outcome.peer]:.3g}",
        ratio,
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
