"""What a pass runs over: a matrix, and whatever goes with its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mvca_dask._core.block import Block
from mvca_dask._core.source import MemorySource, Selection
from mvca_dask._engine.checks import Rule

MAIN = "X"
WEIGHTS = "sample_weight"
LEAVE_OUT = "open_matrix leaves such places out with `mask` or `dropna` (--dropna rows or columns)."


@dataclass(frozen=True)
class Dataset:
    """A matrix with its weights and sides, which index the rows of the matrix's source."""

    selection: Selection
    weights: Selection | None = None
    sides: Mapping[str, Selection] = field(default_factory=dict)
    #: What values each part may hold, by name. By default, any finite number.
    rules: Mapping[str, Rule] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, Selection]:
        weights = {} if self.weights is None else {WEIGHTS: self.weights}
        return {MAIN: self.selection, **weights, **self.sides}

    def rule(self, name: str) -> Rule:
        usual = Rule(negative=name != WEIGHTS, missing_advice=LEAVE_OUT if name == MAIN else "")
        return self.rules.get(name, usual)

    def holding(self, sample: Block) -> "Dataset":
        """Return a dataset of rows drawn from this one."""
        weights = sample.weights
        return Dataset(
            Selection(MemorySource(sample.rows)),
            None if weights is None else Selection(MemorySource(weights[:, None])),
            {name: Selection(MemorySource(side)) for name, side in sample.sides.items()},
            self.rules,
        )
