"""Identifiers are never features, alike in every kind of table."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from mvca_dask import InputError, open_matrix
from mvca_dask._matrix.opening import as_matrix

N = 12
SERIAL = np.arange(1, N + 1)


@pytest.fixture(params=["csv", "parquet", "pandas", "dask"])
def table(request, tmp_path, rng):
    def make(heading, cells, position=0):
        frame = pd.DataFrame(rng.normal(size=(N, 2)), columns=["a", "b"])
        frame.insert(position, heading, cells)
        if request.param in ("pandas", "dask"):
            return frame if request.param == "pandas" else dd.from_pandas(frame, 1)
        getattr(frame, f"to_{request.param}")(path := tmp_path / f"t.{request.param}", index=False)
        return path

    return make


@pytest.mark.parametrize(
    ("heading", "cells", "position"),
    [
        ("row.names", SERIAL, 0),
        ("ID No", SERIAL, 0),
        ("id", SERIAL[::-1] * 17, 2),
        ("#", SERIAL, 0),
        ("Sample", SERIAL + 1000, 1),
        ("patientId", SERIAL // 3 + 40, 1),
        ("user_id", SERIAL * 1.0, 2),
    ],
)
def test_identifiers_are_refused_until_an_option_places_them(table, heading, cells, position):
    source = table(heading, cells, position)
    with pytest.raises(InputError, match=f"'{heading}', may name the rows.*--row-names"):
        open_matrix(source)
    assert list(open_matrix(source, drop_columns=[heading]).feature_names) == ["a", "b"]
    if cells.dtype.kind == "i":
        assert_array_equal(open_matrix(source, row_names=heading).row_names, cells.astype(str))


def test_new_data_follows_the_fits_choice(table):
    source = table("id", SERIAL)
    kept, named = (open_matrix(source, row_names=name)._recipe for name in (False, "id"))
    assert as_matrix(source, kept).shape == (N, 3)
    assert_array_equal(as_matrix(source, named).row_names, SERIAL.astype(str))


def test_serial_numbers_are_data_only_when_that_is_said(table):
    source = table("dose", SERIAL, 1)
    with pytest.raises(InputError, match="'dose', may name the rows"):
        open_matrix(source)
    assert open_matrix(source, row_names=False).shape == (N, 3)


def test_an_identifier_beside_the_chosen_names_is_refused(table):
    with pytest.raises(InputError, match=r"'id', may name the rows.*drop_columns"):
        open_matrix(table("id", SERIAL), row_names="a")


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("ID2", SERIAL * 3),
        ("BID", SERIAL * 3),
        ("id", SERIAL // 11),
        ("id", SERIAL / 7),
        ("number", SERIAL**2),
        ("time", SERIAL - 1),
    ],
)
def test_genes_word_counts_and_times_are_data(table, heading, cells):
    assert open_matrix(table(heading, cells)).shape == (N, 3)
