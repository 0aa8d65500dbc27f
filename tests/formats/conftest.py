import pytest
import scipy.sparse as sp

from mvca_dask import open_matrix
from mvca_dask._matrix.matrix import selection_of
from tests.reading import X, counts, rng, values_of  # noqa: F401


@pytest.fixture(scope="session")
def stored():
    """Return all the values that a source's reader gives, as a dense array."""

    def read(source, **options):
        rows = selection_of(open_matrix(source, **options)).source.read(slice(None))
        return rows.toarray() if sp.issparse(rows) else rows

    return read
