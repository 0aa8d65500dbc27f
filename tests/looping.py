"""All that a solver needs in place of the engine."""

from mvca_dask._core.block import Block, cut_block
from mvca_dask._core.process import Cache, Memo


class Plain:
    """Makes a pass over an array in blocks of `step` rows, and counts the rows that it reads.

    A sample on disk needs a `folder`.
    """

    def __init__(self, X, step, weights=None, folder=None):
        self.cache, self.step, self.n_read = Cache(0, 0, folder), step, 0
        self.whole = Block(X, weights=weights, memo=folder and Memo(self.cache, "X"))

    def blocks(self):
        self.n_read += len(self.whole)
        yield from cut_block(self.whole, self.step)

    def __call__(self, wanted):
        accumulator, blocks = wanted.new_accumulator(), self.blocks()
        if wanted.sample is not None:
            blocks = wanted.sample.pieces(range(len(self.whole)), blocks, self.cache)
        for block in blocks:
            accumulator.add(block)
        return wanted.finished(accumulator.summary())
