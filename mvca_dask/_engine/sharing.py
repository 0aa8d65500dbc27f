"""Runs several jobs over one matrix in the same reads, as many at once as the budget holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, Generic

from mvca_dask._core.block import Block
from mvca_dask._core.combining import amended, together
from mvca_dask._core.errors import BudgetError
from mvca_dask._core.reduction import Accumulator, Needs, Reduction, Solver, T
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.plan import make_plan
from mvca_dask._engine.session import Session


@dataclass(frozen=True)
class Job(Generic[T]):
    """A solver that has not begun, with what it runs over and the memory that it takes."""

    name: str
    dataset: Dataset
    needs: Needs
    solver: Solver[T]
    #: Whether it makes more than one pass.
    rereads: bool = True


def run_job(job: Job[T]) -> T:
    with Session(job.dataset, job.needs, name=job.name, rereads=job.rereads) as session:
        return session.solve(job.solver)


def run_jobs(jobs: Sequence[Job[T]]) -> list[T]:
    """Run jobs whose datasets differ only in their rules and in how they adapt a block."""
    groups: list[list[int]] = []
    for index, job in enumerate(jobs):
        make_plan(job.dataset, job.needs)  # What cannot run alone is refused before any read.
        roomy = (group for group in groups if _fit_together([job, *(jobs[i] for i in group)]))
        if (group := next(roomy, None)) is None:
            groups.append([index])
        else:
            group.append(index)
    results: dict[int, T] = {}
    for group in groups:
        results.update(zip(group, run_job(_joined([jobs[i] for i in group])), strict=True))
    return [results[index] for index in range(len(jobs))]


def _fit_together(jobs: list[Job[T]]) -> bool:
    if len({job.dataset.selection.fills for job in jobs}) > 1:
        return False  # PCA takes standardized rows sparse, and the others take them dense.
    try:
        make_plan(_shared_dataset(jobs), _shared_needs(jobs))
    except BudgetError:
        return False
    return True


def _joined(jobs: list[Job[T]]) -> Job[list[T]]:
    dataset = _shared_dataset(jobs)
    solvers = [
        job.solver
        if job.dataset.adapt is None or dataset.adapt is not None
        else amended(job.solver, partial(_adapted, job.dataset.adapt))
        for job in jobs
    ]
    return Job(
        "+".join(dict.fromkeys(job.name for job in jobs)),
        dataset,
        _shared_needs(jobs),
        together(solvers, dataset.selection.shape[0]),
        any(job.rereads for job in jobs),
    )


def _shared_needs(jobs: list[Job[T]]) -> Needs:
    needs = reduce(add, (job.needs for job in jobs))
    adapts = len({job.dataset.adapt for job in jobs}) > 1
    return replace(needs, row=needs.row + int(jobs[0].dataset.row_bytes) * adapts)


def _shared_dataset(jobs: list[Job[T]]) -> Dataset:
    first = jobs[0].dataset
    rules = {name: reduce(add, (job.dataset.rule(name) for job in jobs)) for name in first.parts}
    alike = all(job.dataset.adapt is first.adapt for job in jobs)
    return replace(first, rules=rules, adapt=first.adapt if alike else None)


def _adapted(adapt: Callable[[Block], Block], reduction: Reduction) -> Reduction:
    if not reduction.reads:
        return reduction
    return replace(reduction, accumulator=partial(_Adapting, adapt, reduction.new_accumulator))


class _Adapting:
    """Gives an accumulator its method's own view of each block."""

    def __init__(self, adapt: Callable[[Block], Block], make: Callable[[], Accumulator]) -> None:
        self._adapt, self._accumulator = adapt, make()

    def add(self, block: Block) -> None:
        self._accumulator.add(self._adapt(block))

    def summary(self) -> Any:
        return self._accumulator.summary()
