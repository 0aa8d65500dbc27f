"""Markers, gene programmes and topics, each against its field's own tool.

The data is simulated unless a test's parameter says "real". The real cells are pbmc_facs.
"""

import gc
import pickle
import warnings
import weakref

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, decomposition
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline

import mvca_dask as md
from benchmarks import programmes
from benchmarks.programmes import matched
from tests.estimators.simulated import counts

BOTH = pytest.mark.parametrize("data", ["simulated", "real"], scope="module")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_budget():
    with dask.config.set({"mvca.memory": "128MB"}):
        yield


def peer(name):
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(name)


def simulated_cells(n_cells=600, n_genes=300):
    """Four types, each with 30 genes of its own. The last five genes are mitochondrial."""
    rng = np.random.default_rng(0)
    profiles = np.tile(rng.gamma(2, 0.3, n_genes) + 0.1, (4, 1))
    for number, profile in enumerate(profiles):
        profile[30 * number :][:30] *= 8
    shares = rng.dirichlet(np.full(4, 0.1), n_cells)
    rates = shares @ profiles * rng.uniform(0.5, 2, (n_cells, 1))
    rates[::20, -5:] *= 20
    obs = {
        "subpop": pd.Categorical(np.array(["B", "NK", "T", "mono"])[shares.argmax(axis=1)]),
        "age": rng.integers(20, 80, n_cells),
        "doublet": rng.random(n_cells) < 0.1,
        "clone": pd.Categorical(rng.choice(["a", "b", None], n_cells)),
    }
    symbols = [f"G{i}" for i in range(n_genes - 5)] + [f"MT-{i}" for i in range(5)]
    return anndata.AnnData(
        sp.csr_matrix(rng.poisson(rates), dtype=np.float32),
        pd.DataFrame(obs, [f"c{i}" for i in range(n_cells)]),
        pd.DataFrame({"symbol": symbols}, [f"ENSG{i}" for i in range(n_genes)]),
    )


def real_cells(request):
    return request.getfixturevalue("real_data") / "singlecell/pbmc_facs.h5ad"


def write_donors(whole, folder):
    """Write three files with the same barcodes and not quite the same genes. Return them joined."""
    rng, parts = np.random.default_rng(0), []
    for number, rows in enumerate(np.array_split(np.arange(whole.n_obs), 3)):
        parts.append(whole[rows, rng.permutation(whole.n_vars)[2:]].copy())
        parts[-1].obs_names = [f"AC{i}-1" for i in range(len(rows))]
        parts[-1].write_h5ad(folder / f"donor{number}.h5ad")
    with warnings.catch_warnings(action="ignore"):
        return anndata.concat(parts, label="donor", merge="first")


@pytest.fixture(scope="module")
def scanpys(data, request, tmp_path_factory):
    """The donors' folder, and scanpy's logs of the kept cells and PCA of the chosen genes."""
    sc, folder = peer("scanpy"), tmp_path_factory.mktemp("donors")
    whole = simulated_cells() if data == "simulated" else anndata.read_h5ad(real_cells(request))
    cells, n_top = write_donors(whole[:600], folder), 100 if data == "simulated" else 500
    with warnings.catch_warnings(action="ignore"):
        cells.X, cells.var["mt"] = cells.X.astype(float), cells.var["symbol"].str.startswith("MT-")
        quality = sc.pp.calculate_qc_metrics(cells, qc_vars=["mt"], percent_top=None)[0]
        cells = cells[quality["pct_counts_mt"].to_numpy() < 4.321].copy()
        cells.obs_names_make_unique()
        chosen = sc.experimental.pp.highly_variable_genes(
            cells, n_top_genes=n_top, batch_key="donor", inplace=False
        )
        genes = cells[:, chosen.index[chosen["highly_variable"]]].copy()
        sc.experimental.pp.normalize_pearson_residuals(genes)
        sc.pp.pca(genes, 5, svd_solver="arpack", dtype="float64")
        sc.pp.normalize_total(cells, target_sum=1e4)
        sc.pp.log1p(cells)
    assert cells.n_obs < whole[:600].n_obs
    return folder, cells, genes


@pytest.mark.slow
@BOTH
def test_an_atlas_gives_scanpys_markers(scanpys, client, small_budget):
    sc, (folder, logs, theirs) = peer("scanpy"), scanpys
    cells = md.open_matrix(folder / "donor*.h5ad", join="inner")
    mito = cells.feature_annotations["symbol"].str.startswith("MT-")
    cells = cells[cells[:, mito].row_stats()["sum"] < 0.04321 * cells.row_stats()["sum"]]
    genes = cells.highly_variable(theirs.n_vars, "pearson_residuals", "source").pearson_residuals()
    steps = make_pipeline(md.PCA(5), md.KMeans(4, random_state=0)).fit(genes)
    markers = cells.normalize("l1", 1e4).log1p().markers(steps.predict(genes), 5)
    markers = markers.join(cells.feature_annotations, on="feature")
    steps[1].export("atlas.h5ad", steps[0].transform(genes))

    ours = anndata.read_h5ad("atlas.h5ad")
    assert list(ours.obs_names) == list(theirs.obs_names)
    assert sorted(ours.var_names) == sorted(theirs.var_names)
    assert_allclose(ours.obsm["X_pca"], theirs.obsm["X_pca"], atol=2e-3)
    assert_allclose(ours.varm["PCs"], theirs[:, ours.var_names].varm["PCs"], atol=1e-4)
    for name in ("variance", "variance_ratio"):
        assert_allclose(ours.uns["pca"][name], theirs.uns["pca"][name], rtol=1e-4)
    best = cluster.KMeans(4, n_init=10, random_state=0).fit(theirs.obsm["X_pca"])
    assert steps[1].inertia_ < 1.01 * best.inertia_

    logs.obs["kmeans"] = ours.obs["kmeans"]
    with warnings.catch_warnings(action="ignore"):
        sc.tl.rank_genes_groups(logs, "kmeans", method="t-test", n_genes=5)
    expected = sc.get.rank_genes_groups_df(logs, None, gene_symbols="symbol")
    assert list(markers["symbol"]) == list(expected["symbol"])
    assert_allclose(markers["score"], expected["scores"], rtol=1e-4)
    assert_allclose(markers["log_fold_change"], expected["logfoldchanges"], rtol=1e-4)


def clustered(source, **options):
    genes = md.open_matrix(source, **options).normalize("l1", 1e4).log1p().highly_variable(60)
    return genes, make_pipeline(md.PCA(5), md.KMeans(4, random_state=0)).fit(genes)


@pytest.mark.parametrize("way", ["files", "reloaded", "pickled", "in memory"])
def test_an_export_has_the_cells_the_genes_and_both_models(way, tmp_path):
    raw = write_donors(simulated_cells(150, 130), tmp_path)
    genes, steps = clustered(raw if way == "in memory" else "donor*.h5ad", join="inner")
    pca, kmeans = steps
    if way == "reloaded":
        md.save(steps, "steps.zarr")
        steps = md.load("steps.zarr")
    elif way == "pickled":
        steps = pickle.loads(pickle.dumps(steps))
    steps[1].export("atlas.h5ad", steps[0].transform(genes))

    found = anndata.read_h5ad("atlas.h5ad")
    raw.obs_names_make_unique()
    assert list(found.obs_names) == list(raw.obs_names)
    for name in ("subpop", "age", "doublet", "clone"):
        pd.testing.assert_series_equal(found.obs[name], raw.obs[name])
    if way != "in memory":
        assert_array_equal(found.obs["source"].cat.codes, raw.obs["donor"].cat.codes)
    assert list(found.var["symbol"]) == list(raw.var["symbol"][genes.feature_names])
    assert_array_equal(found.obs["kmeans"].astype(int), kmeans.labels_)
    assert_allclose(found.obsm["X_pca"], pca.transform(genes), atol=1e-5)
    assert_allclose(found.varm["PCs"], pca.components_.T)
    assert_allclose(found.uns["pca"]["variance"], pca.explained_variance_)
    centres = kmeans.cluster_centers_ @ pca.components_ + pca.mean_
    assert_allclose(found.varm["kmeans"], centres.T, atol=1e-5)
    assert steps[1].feature_annotations_.equals(genes.feature_annotations)


def test_scores_that_were_shuffled_in_place_get_no_names():
    genes, (pca, kmeans) = clustered(simulated_cells(50, 130))
    np.random.default_rng(0).shuffle(scores := pca.transform(genes))
    kmeans.export("atlas.h5ad", scores)
    assert list(anndata.read_h5ad("atlas.h5ad").obs_names) == list(map(str, range(50)))


def test_a_name_that_is_unique_in_the_source_is_kept():
    table = pd.DataFrame(np.eye(5), ["a", "a", "a-1", "b", "a"])
    md.PCA(1).fit(table).export("x.h5ad", table)
    assert list(anndata.read_h5ad("x.h5ad").obs_names) == ["a", "a-1-1", "a-1", "b", "a-2"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
def test_scanpy_and_harmony_take_the_export_as_it_is(tmp_path):
    sc, harmonypy, plt = peer("scanpy"), peer("harmonypy"), peer("matplotlib.pyplot")
    plt.switch_backend("agg")
    whole = simulated_cells()
    whole.X[:200, 120:160] *= 3  # The first donor's batch effect.
    write_donors(whole, tmp_path)
    genes, steps = clustered("donor*.h5ad", join="inner")
    steps[1].export("atlas.h5ad", steps[0].transform(genes))

    adata = sc.read_h5ad("atlas.h5ad")
    sc.pp.neighbors(adata, method="gauss")
    assert adata.uns["neighbors"]["params"]["n_neighbors"] == 15
    points = sc.pl.pca(adata, color="kmeans", annotate_var_explained=True, show=False)
    assert str(round(100 * steps[0].explained_variance_ratio_[0], 2)) in points.get_xlabel()
    sc.pl.pca_loadings(adata, show=False)
    assert (
        plt.gcf().axes[0].texts[0].get_text() == adata.var_names[steps[0].components_[0].argmax()]
    )
    sc.pl.pca_variance_ratio(adata, show=False)
    assert [text.get_text() for text in plt.gca().texts] == [f"PC{i}" for i in range(1, 6)]
    plt.close("all")

    def across_donors():
        first = adata.obs["source"].cat.codes.to_numpy() == 0
        cell, neighbour = adata.obsp["distances"].nonzero()
        return np.mean(first[cell] != first[neighbour])

    before = across_donors()
    adata.obsm["X_harmony"] = harmonypy.run_harmony(adata.obsm["X_pca"], adata.obs, "source").Z_corr
    sc.pp.neighbors(adata, use_rep="X_harmony", method="gauss")
    assert before < 0.42 < across_donors()  # If the donors mix fully, it is 4/9.


@pytest.fixture(scope="module")
def cnmfs(data, request, tmp_path_factory):
    """The cells' file, and the cnmf's programmes. Its starts agree on up to six real ones."""
    peer("cnmf")
    if data == "real":
        path, k = real_cells(request), 6
    else:
        path, k = tmp_path_factory.mktemp("cells") / "cells.h5ad", 4
        simulated_cells().write_h5ad(path)
    with warnings.catch_warnings(action="ignore"):
        return path, programmes.theirs(path, k, 8, n_workers=1)


@pytest.mark.slow
@BOTH
def test_programmes_are_those_of_cnmf(cnmfs, client, small_budget):
    path, theirs = cnmfs
    cells = md.open_matrix(path)
    genes = cells[:, theirs.spectra.columns].standardize(center=False)
    model = md.ConsensusNMF(len(theirs.spectra), random_state=0).fit(genes)
    scaled = cells.normalize("l1", 1e6).standardize()
    scores = scaled.regress(usages := model.shares(genes))

    assert matched(model.components_, theirs.spectra).min() > 0.99
    assert matched(np.asarray(usages).T, theirs.usages.T).min() > 0.9
    # Of the real cells' six, that of the few dendritic cells has 0.88.
    assert np.sort(matched(scores, theirs.scores))[1] > 0.95
    # cnmf regresses on W, not on shares, and with no intercept. That is all the difference.
    W = np.asarray(model.transform(genes), float)
    as_cnmf = np.linalg.solve(W.T @ W, np.cov(W.T) @ scaled.regress(W))
    assert matched(as_cnmf, theirs.scores).min() > 0.99


@pytest.mark.slow
@BOTH
def test_our_own_choice_of_genes_gives_cnmfs_stable_programmes(cnmfs):
    path, theirs = cnmfs
    ours = programmes.ours(path, len(theirs.spectra), 8)
    assert np.sort(matched(ours.scores, theirs.scores))[1] > 0.9
    symbols = md.open_matrix(path).feature_annotations["symbol"].to_numpy()
    own, peers = (
        pd.Series(symbols[np.argsort(-one.scores)[:, :20]].ravel()).str.match(r"RP[LS][\dPA]|MT-")
        for one in (ours, theirs)
    )
    assert own.mean() <= peers.mean() + 0.05


@pytest.mark.parametrize(
    "model",
    [md.NMF(4), md.NMF(4, solver="mu", tol=1e-2), md.ConsensusNMF(4, 2), md.Unmixing(4)],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:These rows may not")
def test_shares_are_parts_of_the_fitted_total(model):
    X = counts(60, 12)
    model = model.set_params(random_state=0).fit(X)
    W, shares = model.transform(X), model.shares(X)
    parts = np.stack([model.inverse_transform(W * one).sum(axis=1) for one in np.eye(4)], axis=1)
    assert_allclose(shares * parts.sum(axis=1, keepdims=True), parts, atol=1e-9)
    assert_allclose(shares.sum(axis=1), 1)
    assert_allclose(model.shares(0 * X[:1]), [[0.25] * 4])
    assert_allclose(model.rescale(1, 7 * model.components_[1]).shares(X), shares, atol=1e-9)


def test_shares_are_lazy_and_are_written():
    (cells := simulated_cells(60, 130)).write_h5ad("cells.h5ad")
    model = md.NMF(3, random_state=0).fit(cells)
    shares, lazy = model.shares(cells), model.shares("cells.h5ad")
    assert (shares.dtype, lazy.dtype) == (np.float32, np.float32)
    assert_allclose(lazy.compute(), shares, atol=1e-6)
    model.save("x.zarr", "cells.h5ad", shares=True)
    assert_allclose(xr.open_zarr("x.zarr")["shares"], shares, atol=1e-6)
    for name in ("x.h5ad", "x.csv"):
        model.export(name, "cells.h5ad", shares=True)
    assert_allclose(anndata.read_h5ad("x.h5ad").obsm["nmf_shares"], shares, atol=1e-6)
    assert_allclose(pd.read_csv("x.csv").filter(like="shares"), shares, atol=1e-6)
    with pytest.raises(md.InputError, match="PCA takes no shares"):
        md.PCA(1).fit(cells).export("y.csv", cells, shares=True)


def distinctive(vectors, words, n):
    """Return the words that each row has most of, beyond the mean of the other rows."""
    leads = [row - np.delete(vectors, i, axis=0).mean(axis=0) for i, row in enumerate(vectors)]
    return [list(np.asarray(words)[np.argsort(-lead)[:n]]) for lead in leads]


def listed(table):
    return table.groupby("component")["feature"].agg(list).tolist()


@pytest.mark.slow
@BOTH
def test_topics_and_clusters_have_scikit_learns_words(data, request, client, small_budget):
    X, words = sp.csr_array(counts(400, 60)[4:]), [f"w{i}" for i in range(60)]
    if data == "real":
        path = request.getfixturevalue("real_data") / "paper/20news_w100.mat"
        news = scipy.io.loadmat(path, squeeze_me=True)
        X, words = sp.csr_array(news["documents"].T, dtype=float)[::4], news["wordlist"]
    sp.save_npz("posts.npz", X)
    posts = md.open_matrix("posts.npz", feature_names=words).tfidf()
    topics = md.NMF(4, tol=1e-9, random_state=0).fit(posts)
    steps = make_pipeline(md.PCA(20), md.KMeans(4, random_state=0)).fit(posts)

    weighed = TfidfTransformer().fit_transform(X)
    H = decomposition.NMF(4, init="nndsvda", tol=1e-9, max_iter=5000).fit(weighed).components_
    H /= np.linalg.norm(H, axis=1, keepdims=True)
    assert sorted(listed(topics.top_features(3, contrast=True))) == sorted(distinctive(H, words, 3))
    pca = decomposition.PCA(20, svd_solver="covariance_eigh").fit(weighed)
    scores = pca.transform(weighed)
    kmeans = cluster.KMeans(4, init=steps[1].cluster_centers_, tol=0).fit(scores)
    assert adjusted_rand_score(kmeans.labels_, np.asarray(steps.predict(posts))) > 0.99
    assert steps[1].inertia_ < 1.01 * cluster.KMeans(4, random_state=0).fit(scores).inertia_
    expected = distinctive(pca.inverse_transform(kmeans.cluster_centers_), words, 3)
    md.save(steps, "steps.zarr")
    for model in (steps[-1], md.load("steps.zarr")[-1]):
        assert listed(model.top_features(3, contrast=True)) == expected


@pytest.fixture
def posts():
    return pd.DataFrame(counts(80, 12)[4:], columns=[f"w{i}" for i in range(12)])


def test_contrast_passes_over_what_all_components_have(posts):
    model = md.KMeans(3, random_state=0).fit(posts := posts.assign(the=200.0) - 50)
    assert set(model.top_features(1)["feature"]) == {"the"}
    table, centres = model.top_features(2, contrast=True), model.cluster_centers_
    assert listed(table) == distinctive(centres, posts.columns, 2)
    place = posts.columns.get_loc(table["feature"][0])
    assert table["weight"][0] == centres[0, place]
    assert table["contrast"][0] == pytest.approx(centres[0, place] - centres[1:, place].mean())

    axes = md.PCA(3).fit(posts)
    expected = distinctive(np.abs(axes.components_), posts.columns, 2)
    assert listed(axes.top_features(2, contrast=True)) == expected
    alone = md.NMF(1).fit(posts + 50)
    assert listed(alone.top_features(99, contrast=True)) == listed(alone.top_features(99))


def in_columns(model, names):
    table = model.top_features(len(names)).pivot(index="component", columns="feature")
    return table["weight"][list(names)].to_numpy()


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_a_pipelines_centres_are_means_in_the_first_columns(posts, output):
    posts = posts.drop(columns="w5")
    steps = make_pipeline(md.MVCA(11), md.PCA(11, scale=True), md.KMeans(3, random_state=0))
    steps.set_output(transform=output).fit(posts)
    assert_allclose(
        in_columns(steps[-1], posts), posts.groupby(steps[-1].labels_).mean(), atol=1e-9
    )


def test_directions_are_traced_without_the_mean(posts):
    pca, kmeans = make_pipeline(md.PCA(4), md.KMeans(3, metric="cosine", random_state=0)).fit(posts)
    expected = kmeans.cluster_centers_ @ pca.components_
    assert_allclose(in_columns(kmeans, posts), expected, atol=1e-12)
    pca.fit(posts[::2])
    assert_allclose(in_columns(kmeans, posts), expected, atol=1e-12)


def test_changed_scores_are_not_traced(posts):
    scores = md.PCA(4).fit_transform(posts)
    for changed in (2 * scores, md.open_matrix(scores).standardize()):
        assert set(md.KMeans(2).fit(changed).top_features(9)["feature"]) == {0, 1, 2, 3}


def test_noting_the_earlier_model_holds_none_of_its_sums_or_rows():
    X = np.random.default_rng(0).random((2000, 200))
    steps = make_pipeline(md.PCA(2, solver="tall"), md.KMeans(2, random_state=0)).fit(X)
    pca, kmeans = steps
    plain = md.KMeans(2, random_state=0).fit(pca.transform(X).copy())
    whole, first, second, unnoted = (len(pickle.dumps(one)) for one in (steps, pca, kmeans, plain))
    assert first > 8 * 200 * 200 / 2  # The covariance, for partial_fit.
    assert second - unnoted < 6 * pca.components_.nbytes
    assert whole - first - unnoted < 1500

    watched = [weakref.ref(one) for one in (X, pca, pca.transform(X))]
    del X, pca, steps
    gc.collect()
    assert [one() for one in watched] == [None] * 3
    assert len(kmeans.top_features(200)) == 400
