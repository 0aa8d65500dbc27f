"""A race: our fit and the peers', timed in turn, each with its quality recomputed."""

import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

OURS = "mvca-dask"
# float32 sums differ by this much from one summation order to the next.
SAME_QUALITY = 1e-5
# Local optima from different starts count as equal within this share.
SAME_OPTIMUM = 1e-3
# OpenMP's and OpenBLAS's threads spin for a while after their work.
PAUSE_SECONDS = 0.2
# An entrant that has used this much time varies too little to be worth running again.
SLOW_SECONDS = 5

#: Takes a seed, and returns what the race's quality measures, or that in a `Timed`.
Fit = Callable[[int], Any]


class Unavailable(Exception):
    """What a benchmark needs, and this machine lacks."""


@dataclass(frozen=True)
class Timed:
    """The result of an entrant that timed itself."""

    seconds: float
    result: Any


@dataclass(frozen=True)
class Quality:
    #: Lower is better.
    of: Callable[[Any], float]
    #: The share by which an objective may exceed the other side's.
    slack: float = SAME_QUALITY
    #: If given, the figure is an error, which must be at most this whatever the other side's is.
    bound: float | None = None

    def holds(self, figure: float, other: float) -> bool:
        return figure <= (other * (1 + self.slack) if self.bound is None else self.bound)


@dataclass(frozen=True)
class Race:
    ours: Fit
    peers: Mapping[str, Fit]
    #: None where the peer computes nothing to compare.
    quality: Quality | None
    rounds: int = 3
    #: Whether a peer whose answer is worse than ours is out of the race. The best always stays.
    equal_peers_only: bool = False
    #: Whether the peers are ever stricter settings of one, to try until one equals our quality.
    ladder: bool = False
    #: Whether the seed decides the quality, so that every entrant runs every round with a new one.
    seed_matters: bool = False
    #: What else to say of our result.
    note: Callable[[Any], str] = lambda _: ""


@dataclass(frozen=True)
class Outcome:
    rule: Quality | None
    #: The medians of every entrant.
    seconds: dict[str, float]
    quality: dict[str, float]
    peer: str
    note: str

    @property
    def ratio(self) -> float:
        return self.seconds[self.peer] / self.seconds[OURS]

    @property
    def good_enough(self) -> bool:
        return self.rule is None or self.rule.holds(self.quality[OURS], self.quality[self.peer])


@dataclass
class _Record:
    seconds: list[float] = field(default_factory=list)
    quality: list[float] = field(default_factory=list)
    spent: float = 0


def timed(fit: Fit, seed: int) -> Timed:
    with warnings.catch_warnings():
        # A fixed count of steps does not converge, and is not meant to.
        warnings.simplefilter("ignore")
        start = time.perf_counter()
        result = fit(seed)
        return result if isinstance(result, Timed) else Timed(time.perf_counter() - start, result)


def run(race: Race, pause: float = PAUSE_SECONDS) -> Outcome:
    entrants = {OURS: race.ours, **race.peers}
    records = {name: _Record() for name in entrants}

    def enter(name: str, done: Timed, spent: float) -> None:
        record = records[name]
        record.seconds.append(done.seconds)
        record.spent += spent
        if race.quality is not None and (race.seed_matters or not record.quality):
            record.quality.append(race.quality.of(done.result))

    def equals_ours(name: str) -> bool:
        figures = (statistics.median(records[side].quality) for side in (name, OURS))
        return race.quality.holds(*figures)

    # The first fit loads our kernels. A slow one counts none the less, and is not made again.
    first = timed(race.ours, 0)
    if first.seconds > 2 * SLOW_SECONDS and not race.seed_matters:
        enter(OURS, first, first.seconds)
    note = race.note(first.result)
    del first
    for turn in range(race.rounds):
        for name, fit in entrants.items():
            if race.seed_matters or records[name].spent <= SLOW_SECONDS:
                time.sleep(pause)
                start = time.perf_counter()
                done = timed(fit, turn if race.seed_matters else 0)
                enter(name, done, time.perf_counter() - start)
            if race.ladder and name != OURS and equals_ours(name):
                break

    ran = {name: record for name, record in records.items() if record.seconds}
    seconds = {name: statistics.median(record.seconds) for name, record in ran.items()}
    quality = {name: statistics.median(r.quality) for name, r in ran.items() if r.quality}
    peers = [name for name in ran if name != OURS]
    if race.equal_peers_only or race.ladder:
        peers = list(filter(equals_ours, peers)) or [min(peers, key=quality.__getitem__)]
    fastest = min(peers, key=seconds.__getitem__)
    return Outcome(race.quality, seconds, quality, fastest, note)
