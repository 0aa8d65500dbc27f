"""New data is checked against the labels of the fitted columns, in a loaded model too."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from mvca_dask import PCA, FitWarning, InputError, load, open_matrix

X = np.random.default_rng(0).normal(size=(9, 4))
ORDER = [2, 0, 3, 1]
DAYS = pd.date_range("2020-01-01", periods=4)
LABELS = {
    "default": pd.RangeIndex(4),
    "shuffled positions": pd.Index([1, 3, 0, 2]),
    "large integers": pd.Index(10**12 + np.arange(4)),
    "floats": pd.Index([400.1, 410.2, 420.3, 430.4]),
    "close floats": pd.Index(1.7e9 + np.arange(4) / 2),
    "tiny and huge floats": pd.Index([1e-9, 1e-8, 1e-7, 1e6]),
    "dates": DAYS,
    "zoned dates": DAYS.tz_localize("Asia/Tokyo"),
    "durations": pd.to_timedelta([1, 2, 3, 4], "s"),
    "periods": DAYS.to_period("D"),
    "intervals": pd.interval_range(0, 4),
    "tuples": pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
    "mixed": pd.Index(["a", 1, 2.5, None]),
}


@pytest.fixture
def fitted(tmp_path):
    def fit(source, **options):
        model = PCA(2).fit(open_matrix(source, **options))
        model.save(tmp_path / "model.zarr")
        return model, load(tmp_path / "model.zarr")

    return fit


def check(models, same, others, cause):
    for model in models:
        for source in same:
            assert_allclose(model.transform(source), models[0].transform(same[0]), atol=1e-12)
        for source in others:
            with pytest.raises(InputError, match=cause):
                model.transform(source)


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_columns_of_any_type_in_another_order(fitted, labels):
    frame = pd.DataFrame(X, columns=labels)
    others = [frame.iloc[:, ORDER], frame.iloc[:, [1, 0, 2, 3]], frame.iloc[:, ::-1]]
    check(fitted(frame), [X, frame], others, "differs from the fit's|same order")


def test_default_labels_contradict_only_a_reordering_of_themselves(fitted):
    check(fitted(pd.DataFrame(X, columns=ORDER)), [X], [pd.DataFrame(X)], "label 0 is 0")
    named = PCA(2).fit(pd.DataFrame(X, columns=[1, 2, 3, 4])), PCA(2).fit(X)
    check(named, [X, pd.DataFrame(X)], [], "")
    later = pd.DataFrame(X, columns=[4, 5, 6, 7])
    check([PCA(2).fit(pd.DataFrame(X))], [X, later.add_prefix("c")], [later], "label 0 is 4")


def test_other_dates_that_are_stored_as_the_same_numbers(fitted):
    later = pd.DataFrame(X, columns=DAYS + pd.Timedelta(days=31))
    hours = xr.DataArray(X, dims=("s", "t")).assign_coords(
        t=("t", [24.0, 48, 72, 96], {"units": "hours since 2019-12-31"})
    )
    check(fitted(pd.DataFrame(X, columns=DAYS)), [X, hours], [later], "2020-02-01")


@pytest.mark.parametrize("kind", ["default", "floats", "dates"])
def test_a_file_spells_the_same_labels_as_text(tmp_path, kind):
    frame = pd.DataFrame(X, columns=LABELS[kind])
    text = frame.set_axis(LABELS[kind].astype(str), axis=1)
    text.to_parquet(same := tmp_path / "same.parquet")
    text.iloc[:, ORDER].to_parquet(other := tmp_path / "other.parquet")
    check([PCA(2).fit(frame)], [X, same], [other], "differs")
    check([PCA(2).fit(same)], [X, frame], [frame.iloc[:, ORDER]], "differs")


def test_words_against_numbers_are_warned_of():
    model = PCA(2).fit(pd.DataFrame(X, columns=list("abcd")))
    with pytest.warns(FitWarning, match="by position"):
        model.transform(pd.DataFrame(X, columns=LABELS["floats"]))


def test_coordinates_that_are_no_index(fitted):
    spectra = xr.DataArray(X, {"nm": ("band", LABELS["floats"])}, ("pixel", "band"))
    single = spectra.assign_coords(nm=spectra.nm.astype(np.float32))
    check(fitted(spectra), [X, single], [spectra[:, ORDER]], "'nm' differs")


def test_a_curvilinear_grid(fitted):
    lat = (("y", "x"), [[10.0, 10.5], [20.0, 20.5]])
    field = xr.DataArray(X.reshape(9, 2, 2), {"lat": lat}, ("time", "y", "x"))
    stacked = field.stack(cell=("y", "x"))
    same = [X, field.transpose("x", "time", "y"), stacked]
    others = [field[:, ::-1], field.stack(cell=("x", "y")), open_matrix(field, features=("x", "y"))]
    check(fitted(field, features=("y", "x")), same, others, "'lat' differs|axes x, y")


def test_the_same_anatomy_stored_the_other_way(fitted, tmp_path):
    ras = nibabel.Nifti1Image(X.T.reshape(2, 2, 1, 9), np.diag([2.0, 2, 2, 1]))
    las = ras.as_reoriented(np.array([[0, -1], [1, 1], [2, 1]]))
    models = fitted(ras, features=(0, 1, 2))
    check(models, [X, ras], [las], "affines differ")
    for call in (models[1].save, models[1].export):
        with pytest.raises(InputError, match="affines differ"):
            call(tmp_path / "scores.csv", las)
    # With frames as the columns, voxels are only rows.
    assert PCA(2).fit(ras).transform(las).shape == (4, 2)
