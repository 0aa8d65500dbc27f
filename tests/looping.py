"""All that a solver needs in place of the engine."""

from mvca_dask._core.block import Block


class Plain:
    """Makes a pass over an array in blocks of `step` rows, and counts the rows that it reads."""

    def __init__(self, X, step, weights=None):
        self.whole, self.step, self.n_read = Block(X, weights=weights), step, 0

    def __call__(self, wanted):
        whole, rows = self.whole, wanted.rows or range(len(self.whole))
        self.n_read += len(rows)
        accumulator = wanted.new_accumulator()
        for start in range(rows.start, rows.stop, self.step):
            accumulator.add(whole.take(slice(start, min(start + self.step, rows.stop))))
        summary = accumulator.summary()
        return summary if wanted.finish is None else wanted.finish(summary)
