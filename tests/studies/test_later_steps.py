"""A later step neither forgets nor repeats what an earlier one did. The data is simulated."""

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import decomposition
from sklearn.pipeline import make_pipeline

import mvca_dask as md
from tests.estimators.simulated import counts
from tests.studies.test_jobs import cells, in_a_folder, run  # noqa: F401

X = counts(120, 30)


def logged(raw):
    other = raw.copy()
    other.X = other.X.log1p()
    other.uns["log1p"] = {"base": None}
    return other


def with_foreign_scores(annotated):
    annotated.obsm["X_pca"] = decomposition.PCA(3).fit_transform(X[::-1] ** 0.5)
    annotated.uns["pca"] = {"variance": np.ones(3), "params": {"zero_center": True}}
    return annotated


@pytest.mark.parametrize("saved", ["no", "together", "apart"])
def test_clusters_take_only_their_own_models_scores(saved):
    pipeline = make_pipeline(md.PCA(3), md.KMeans(3, random_state=0))
    pca, kmeans = pipeline.fit(md.open_matrix(cells(X)).log1p())
    if saved == "together":
        md.save(pipeline, "both.zarr")
        pca, kmeans = md.load("both.zarr")
    elif saved == "apart":
        pca.save("pca.zarr")
        kmeans.save("km.zarr")
        pca, kmeans = md.load("pca.zarr"), md.load("km.zarr")
    new = with_foreign_scores(cells(X))
    with pytest.raises(md.InputError, match=r"X_pca may be another fit's.*annotate"):
        kmeans.annotate(new)
    md.PCA(3).fit(cells(X[:50])).annotate(new)
    with pytest.raises(md.InputError, match="another fit's"):
        kmeans.annotate(new)

    pca.annotate(new)
    reference = decomposition.PCA(3).fit(np.log1p(X))
    assert_allclose(new.uns["pca"]["variance"], reference.explained_variance_, rtol=1e-4)
    assert "params" not in new.uns["pca"]
    new[10:].copy().write_h5ad("new.h5ad")
    kmeans.annotate(new := anndata.read_h5ad("new.h5ad"))
    expected = cdist(reference.transform(np.log1p(X[10:])), kmeans.cluster_centers_).argmin(axis=1)
    assert_array_equal(new.obs["kmeans"].astype(int), expected)

    new.obsm["X_pca"] = -new.obsm["X_pca"]
    with pytest.raises(md.InputError, match="another fit's"):
        kmeans.annotate(new)
    kmeans.annotate(new, variable="obsm/X_pca")


@pytest.mark.parametrize("named", [False, True])
def test_clusters_of_another_tools_scores_take_those_alone(named):
    own = with_foreign_scores(cells(X))
    source = md.open_matrix(own, variable="obsm/X_pca") if named else own.obsm["X_pca"]
    fitted = md.KMeans(3, random_state=0).fit(source)
    fitted.save("km.zarr")
    md.load("km.zarr").annotate(own)
    assert_array_equal(own.obs["kmeans"].astype(int), fitted.labels_)
    own.obsm["X_pca"] = -own.obsm["X_pca"]
    with pytest.raises(md.InputError, match="another fit's"):
        fitted.annotate(own)


def test_logs_are_taken_exactly_once():
    raw, prepared = cells(X), logged(cells(X))
    expected = decomposition.PCA(3).fit_transform(np.log1p(X))
    takes_counts, takes_logs = (md.PCA(3).fit(M) for M in (md.open_matrix(raw).log1p(), prepared))
    prepared.write_h5ad("logged.h5ad")
    for model in (takes_counts, md.PCA(3).fit(raw)):
        with pytest.raises(md.InputError, match=r"logged already.*layers/counts"):
            model.annotate(prepared)
        with pytest.raises(md.InputError, match="logged already"):
            model.transform("logged.h5ad")
    with pytest.raises(md.InputError, match="logged twice"):
        md.open_matrix("logged.h5ad").normalize("l1").log1p()
    for sources in ([raw, prepared], [raw.to_df(), raw, prepared]):
        with pytest.raises(md.InputError, match="only one is logged"):
            md.open_matrix(sources)
    with pytest.raises(md.InputError, match="holds counts"):
        takes_logs.annotate(raw)
    assert_allclose(takes_logs.transform(prepared), expected, atol=1e-3)
    prepared.layers["counts"] = raw.X
    takes_counts.annotate(prepared, variable="layers/counts")
    assert_allclose(prepared.obsm["X_pca"], expected, atol=1e-3)
    prepared.X = raw.X  # The note in `uns` stays.
    assert_allclose(takes_counts.transform(prepared), expected, atol=1e-3)


def test_zeros_stand_in_for_most_columns_only_if_that_is_said():
    model, few = md.PCA(3).fit(cells(X)), cells(X)[:, :3].copy()
    with pytest.raises(md.InputError, match=r"lacks 90% .*always-zero"):
        model.align(few, missing="zero")
    filled = model.align(few, missing="always-zero").to_dask().compute()
    assert_array_equal(filled.toarray(), X * (np.arange(30) < 3))


def test_the_columns_that_a_model_uses_are_those_that_count():
    model = md.PCA(2).fit(md.open_matrix(cells(X)).log1p()[:, :5])
    aligned = model.align(cells(X)[:, :6].copy(), missing="zero")
    assert_allclose(aligned.to_dask().compute().toarray(), np.log1p(X[:, :5]), rtol=1e-6)
    with pytest.raises(md.InputError, match="lacks 80% "):
        model.align(cells(X)[:, 4:].copy(), missing="zero")


LEAST = int(np.median(np.count_nonzero(X, axis=1)))
KEPT = np.count_nonzero(X, axis=1) >= LEAST


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "again"),
    [
        (f"--min-nonzero {LEAST} --model-only", ""),
        (f"--min-nonzero {LEAST}", f"--min-nonzero {LEAST}"),
        ("--mask kept.npy", ""),
        ("--mask kept.npy --min-nonzero 1", "--min-nonzero 1"),
    ],
)
def test_after_fits_the_same_rows(first, again):
    np.save("x.npy", X)
    np.save("kept.npy", KEPT)
    run(f"pca x.npy {first} --log1p --standardize -k 3 -o pca.zarr")
    run(f"pca x.npy --after pca.zarr {again} -k 2 -o two.zarr")
    assert_allclose(md.load("two.zarr")[-1].mean_, 0, atol=1e-6)
    run("kmeans x.npy --after two.zarr -k 3 --seed 0 --export km.csv")
    assert_array_equal(pd.read_csv("km.csv")["labels"] >= 0, KEPT)


def test_after_refuses_to_guess_at_a_mask():
    np.save("x.npy", X)
    md.PCA(2).fit(md.open_matrix("x.npy")[KEPT]).save("pca.zarr")
    with pytest.raises(AssertionError, match=r"left out some(?s:.*)--mask"):
        run("kmeans x.npy --after pca.zarr -k 3 -o km.zarr")
    run("kmeans x.npy --after pca.zarr --min-nonzero 0 -k 3 -o km.zarr")
    assert len(md.load("km.zarr")[-1].labels_) == len(X)


def test_update_keeps_the_fits_filter():
    np.save("old.npy", X[:60])
    np.save("new.npy", X[60:])
    run(f"pca old.npy --min-nonzero {LEAST} --solver tall -k 2 -o old.zarr")
    run("update old.zarr new.npy -o new.zarr")
    assert_allclose(md.load("new.zarr").mean_, X[KEPT].mean(axis=0), rtol=1e-6)
