import subprocess
import sys

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask import plot


def test_the_spectrum_is_that_of_a_dense_eigensolver_with_the_choice_marked(digits):
    eigenvalues, axes = np.linalg.eigh(digits.T @ digits / len(digits))
    eigenvalues, values = eigenvalues[::-1], (digits.mean(axis=0) @ axes[:, ::-1]) ** 2
    best = np.argsort(-values)[:3]
    given = Figure().add_subplot()

    ax = plot.spectrum(md.MVCA(3).fit(digits), n_ranks=30, ax=given)

    assert ax is given
    assert_allclose(ax.lines[0].get_ydata(), eigenvalues[:30] / eigenvalues[0], rtol=1e-8)
    others, marked = ({round(b.get_center()[0]): b.get_height() for b in c} for c in ax.containers)
    assert sorted(marked) == sorted(best + 1)
    heights = [(others | marked)[rank] for rank in range(1, 31)]
    assert_allclose(heights, values[:30] / values.max(), rtol=1e-6, atol=1e-14)
    assert [(t.get_text(), t.get_position()[0]) for t in ax.texts] == [
        (str(number), rank + 1) for number, rank in enumerate(best)
    ]


def test_pca_shows_shares_and_their_running_total(digits):
    variances = np.linalg.eigvalsh(np.cov(digits.T))[::-1]
    ax = plot.spectrum(md.PCA(4).fit(digits))
    assert_allclose(ax.lines[0].get_ydata(), np.cumsum(variances[:4]) / variances.sum())


@pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")
@pytest.mark.parametrize(
    "X", [np.zeros((5, 3)), np.ones((5, 3)), np.vstack([np.eye(3), -np.eye(3)])]
)
def test_a_spectrum_with_zeros_is_drawn_without_a_warning(X):
    ax = plot.spectrum(md.MVCA(2).fit(X))
    ax.figure.canvas.draw()
    assert 0 < ax.get_ylim()[0] < 1 < ax.get_ylim()[1]


def test_convergence_draws_the_history_and_says_how_it_ended(digits):
    model = md.KMeans(5, init=digits[:5], tol=0, max_iter=3).fit(digits)
    ax = plot.convergence(model)
    assert_array_equal(ax.lines[0].get_xydata().T, [[1, 2, 3], model.history_])
    assert ax.get_title() == "Stopped without converging after 3 iterations"


@pytest.mark.parametrize("kind", [md.KMeans, md.FuzzyCMeans, md.PCA, md.NMF])
@pytest.mark.filterwarnings("ignore:The best k")
def test_a_sweep_marks_its_best_k(kind):
    X = np.repeat(9 * np.eye(3, 6), 60, axis=0) + np.random.default_rng(0).random((180, 6))
    found = md.sweep(kind(random_state=0), X, range(2, 5))
    curve, ring = found.plot().lines
    assert_array_equal(curve.get_xydata().T, [[2, 3, 4], found.table[found.criterion]])
    assert list(ring.get_xdata()) == [found.best_k]


def test_a_sweep_of_noise_marks_no_k():
    with pytest.warns(md.FitWarning, match="No k"):
        found = md.sweep(md.PCA(random_state=0), np.random.default_rng(0).random((99, 6)), [1, 2])
    ax = found.plot()
    assert (len(ax.lines), ax.get_title()) == (1, "No k stands out")


@pytest.mark.filterwarnings("ignore:No k stands out", "ignore:The best k")
def test_shares_near_one_are_ticked_in_full(digits):
    ax = md.sweep(md.MVCA(), digits, range(2, 6)).plot()
    ax.figure.draw_without_rendering()
    assert all(0.999 < float(tick.get_text()) < 1.001 for tick in ax.get_yticklabels())


def test_the_spectrums_key_fits_over_half_a_page(digits):
    figure, (ax, _) = pyplot.subplots(1, 2, figsize=(8, 3), layout="constrained")
    key = plot.spectrum(md.MVCA(3).fit(digits), ax=ax).get_legend()
    figure.draw_without_rendering()
    assert key.get_window_extent().width < ax.get_window_extent().width


def test_a_model_that_lacks_the_picture_is_named_and_leaves_no_figure(digits):
    pca = md.PCA(2).fit(digits)
    for call, message in [
        (lambda: plot.spectrum(md.MVCA()), "fitted model"),
        (lambda: plot.spectrum(pca, n_ranks=0), "n_ranks"),
        (lambda: plot.spectrum(pca, ax=[]), "one matplotlib Axes"),
        (lambda: plot.convergence(pca), "PCA has no history"),
        (lambda: plot.sweep(pca), "what sweep returns"),
        (lambda: plot.components(md.KernelECA(gamma=1e-3).fit(digits[:30])), "KernelECA has no"),
    ]:
        with pytest.raises(md.InputError, match=message):
            call()
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_extra_is_named():
    program = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "from mvca_dask import plot\n"
        "assert 'sklearn' not in sys.modules\n"
        "plot.scatter([[1, 2], [3, 4]])"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "need matplotlib. Install the extra 'plot'" in run.stderr.splitlines()[-1]
