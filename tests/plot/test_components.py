import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

import mvca_dask as md
from mvca_dask import plot

ROWS = np.random.default_rng(0).random((20, 12))


def words(ax):
    return {
        t.get_text(): b.get_width() for t, b in zip(ax.get_yticklabels(), ax.patches, strict=True)
    }


def test_frames_are_drawn_at_their_middles_with_a_gap_for_one_left_out():
    times = {
        "frame_start": ("frame", [0, 60, 120, 240]),
        "frame_duration": ("frame", [60, 60, 120, 240]),
    }
    scan = xr.DataArray(ROWS[:, :4], times, ("voxel", "frame"))
    model = md.PCA(2).fit(md.open_matrix(scan, mask=np.array([1, 0, 1, 1], bool)))
    ax = plot.components(model)
    assert_array_equal(ax.lines[1].get_xdata(), [0.5, 1.5, 3, 6])
    assert_array_equal(ax.lines[1].get_ydata(), np.insert(model.components_[1], 1, np.nan))
    assert ax.get_xlabel() == "time (min)"


def test_a_header_of_numbers_is_an_axis():
    table = pd.DataFrame(ROWS[:, :3], columns=["400", "410", "450"])
    assert_array_equal(plot.components(md.PCA(1).fit(table)).lines[0].get_xdata(), [400, 410, 450])


def test_images_have_the_sources_shape_or_one_that_is_given():
    flat = md.PCA(2).fit(ROWS)
    folded = md.PCA(2).fit(md.open_matrix(ROWS.reshape(20, 3, 4), features=(1, 2)))
    for axes in (plot.components(flat, shape=(3, 4)), plot.components(folded)):
        mesh = axes[1].collections[0]
        assert_allclose(mesh.get_array(), flat.components_[1].reshape(3, 4))
        assert mesh.norm(0) == 0.5


def test_a_masked_volume_is_cut_where_it_is_fullest():
    mask = np.zeros((3, 2, 2), bool)
    mask[0] = True
    matrix = md.open_matrix(ROWS.reshape(20, 3, 2, 2), features=(1, 2, 3), mask=mask)
    model = md.PCA(1).fit(matrix)
    assert_array_equal(
        plot.components(model)[0].collections[0].get_array().ravel(), model.components_[0]
    )


def test_words_are_the_heaviest_columns_and_stay_text():
    names = [f"$\\bad{index}$" for index in range(12)]
    model = md.PCA(1).fit(pd.DataFrame(ROWS, columns=names))
    (ax,) = plot.components(model, n_words=3)
    ax.figure.canvas.draw()
    weights = pd.Series(model.components_[0], names)
    assert words(ax) == weights[weights.abs().nlargest(3).index].to_dict()


def test_a_centres_words_are_those_that_set_it_apart():
    X = np.array([[100.0, 4, 0], [100, 0, 1]])
    axes = plot.components(md.KMeans(2, init=X).fit(X), names=["the", "cat", "dog"], n_words=1)
    assert [words(ax) for ax in axes] == [{"cat": 2}, {"cat": -2}]


def test_many_unnamed_columns_are_curves_only_if_neighbours_are_alike():
    rough = np.random.default_rng(0).random((10, 300))
    assert plot.components(md.PCA(1).fit(rough.cumsum(axis=1))).get_xlabel() == "column"
    assert all(
        name.startswith("column ") for name in words(plot.components(md.PCA(1).fit(rough))[0])
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "pie"}, "kind must be"),
        ({"kind": "images"}, "Give the shape"),
        ({"shape": (5, 5)}, "no image of shape"),
        ({"names": ["a"]}, "each of the 12 columns"),
        ({"kind": "curves", "shape": (3, 4)}, "shape is for"),
        ({"kind": "words", "n_words": 0}, "n_words"),
        ({"which": [2]}, "from 0 to 1"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(md.InputError, match=message):
        plot.components(md.PCA(2).fit(ROWS), **options)


def test_variables_side_by_side_get_a_map_each():
    u, v = ROWS.reshape(20, 2, 2, 3).swapaxes(0, 1).copy()
    v[:, 0, 0] = np.nan
    winds = xr.Dataset({"u": (("time", "y", "x"), u), "v": (("time", "y", "x"), v)})
    matrix = md.open_matrix(winds, variable=["u", "v"], features=("y", "x"), dropna="columns")
    model = md.PCA(2).fit(matrix)
    maps = np.insert(model.components_, 6, np.nan, axis=1).reshape(4, 2, 3)
    axes = plot.components(model)
    assert [ax.get_title() for ax in axes] == [f"component {i}, {v}" for i in "01" for v in "uv"]
    assert_array_equal([ax.collections[0].get_array().filled(np.nan) for ax in axes], maps)
    (chosen,) = plot.components(model, which=[1], at={"variable": 0})
    assert_array_equal(chosen.collections[0].get_array(), maps[2])


def test_a_pipelines_clusters_are_drawn_in_the_sources_words():
    table = pd.DataFrame(ROWS[:, :4], columns=list("abcd"))
    pipeline = make_pipeline(md.PCA(4), md.KMeans(2, random_state=0)).fit(table)
    means = table.groupby(pipeline.predict(table)).mean()
    expected = (means.loc[1] - means.mean()).to_dict()
    assert words(plot.components(pipeline[-1])[1]) == pytest.approx(expected)
