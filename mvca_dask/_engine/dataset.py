"""What a pass runs over: a matrix, and whatever goes with its rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from mvca_dask._core.block import Block, Rows
from mvca_dask._core.source import Selection, Source, StoredRows
from mvca_dask._engine.checks import Rule
from mvca_dask._sources.arrays import MemorySource

MAIN = "X"
WEIGHTS = "sample_weight"
LEAVE_OUT = (
    "open_matrix leaves such places out with `mask` or `dropna` (--dropna rows or columns). PCA "
    "and NMF can fit around scattered gaps, with missing='ignore'."
)


@dataclass(frozen=True)
class Dataset:
    """A matrix, with weights and other matrices that index the rows of its source."""

    selection: Selection
    weights: Selection | None = None
    aligned: Mapping[str, Selection] = field(default_factory=dict)
    #: What values each part may hold, by name. By default, any finite number.
    rules: Mapping[str, Rule] = field(default_factory=dict)
    #: A method's own view of each checked block, such as rows of unit length.
    adapt: Callable[[Block], Block] | None = None
    #: Whether the entries of a sparse row must be in order.
    ordered: bool = True

    @classmethod
    def of(cls, sample: Block | StoredRows) -> "Dataset":
        def selection(rows: Rows) -> Selection:
            return Selection(rows if isinstance(rows, Source) else MemorySource(rows))

        return cls(
            selection(sample.rows),
            None if sample.weights is None else selection(sample.weights[:, None]),
            {name: selection(rows) for name, rows in sample.sides.items()},
        )

    @property
    def parts(self) -> dict[str, Selection]:
        weights = {} if self.weights is None else {WEIGHTS: self.weights}
        return {MAIN: self.selection, **weights, **self.aligned}

    @property
    def row_bytes(self) -> float:
        return sum(part.row_bytes for part in self.parts.values())

    def rule(self, name: str) -> Rule:
        usual = Rule(negative=name != WEIGHTS, missing_advice=LEAVE_OUT if name == MAIN else "")
        return self.rules.get(name, usual)

    def detached(self) -> "Dataset":
        """Return this with nothing of any row in it, for all the tasks to share."""
        parts = {
            name: replace(part, source=part.source.detached(), keep=None)
            for name, part in self.parts.items()
        }
        return replace(
            self, selection=parts.pop(MAIN), weights=parts.pop(WEIGHTS, None), aligned=parts
        )
