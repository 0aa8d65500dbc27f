import pytest
import scipy.sparse as sp

from mvca_dask import open_matrix
from tests.reading import X, counts, rng, values_of  # noqa: F401


@pytest.fixture(scope="session")
def stored():
    """Return all the values that a source's reader gives, as a dense array."""

    def read(source, **options):
        rows = open_matrix(source, **options)._dataset.source.read(slice(None))
        return rows.toarray() if sp.issparse(rows) else rows

    return read
