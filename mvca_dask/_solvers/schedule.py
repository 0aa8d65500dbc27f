"""How long an iterative fit works, and on how many rows at first."""

from dataclasses import dataclass
from typing import NamedTuple


class Tolerances(NamedTuple):
    """A method's default bounds on the objective's relative change."""

    #: Where the sample holds every row, where it does not, and for the passes that follow.
    whole: float
    sample: float
    passes: float
    #: For a sample on disk, if not the same as for the passes.
    spilled: float | None = None


@dataclass(frozen=True)
class Stopping:
    #: Bounds the objective's relative change. At 0, every iteration is made.
    tol: float
    max_iter: int
    #: If given, bounds `Totals.change` instead.
    change_tol: float | None = None


@dataclass(frozen=True)
class Schedule:
    n_init: int
    tol: float | None
    max_iter: int
    sample_size: int
    change_tol: float | None = None
    #: How many starts the budget holds side by side.
    starts_at_once: int = 1
    max_passes: int | None = None
    #: The rows of a sample on disk, if there is one. The sample in memory is drawn from them.
    n_spilled: int = 0
    #: What a row of the sample takes, with the copies that are made of it.
    row_bytes: float = 0.0
    #: The sample in memory has at least so many rows, however small the budget.
    fewest_rows: int = 1

    def on_sample(self, defaults: Tolerances, whole: bool) -> Stopping:
        if whole:
            return Stopping(self.tol or defaults.whole, self.max_iter, self.change_tol)
        return Stopping(min(self.tol or defaults.sample, defaults.sample), self.max_iter)

    def on_spilled(self, defaults: Tolerances, max_iter: int) -> Stopping:
        """An iteration there costs a small part of a pass, so it is worth making for less gain."""
        return Stopping(defaults.spilled or defaults.passes, min(max_iter, self.max_iter))

    def on_all(self, defaults: Tolerances, n_rows: int) -> Stopping:
        default = defaults.whole if n_rows <= self.sample_size else defaults.passes
        return Stopping(default if self.tol is None else self.tol, self.max_iter, self.change_tol)
