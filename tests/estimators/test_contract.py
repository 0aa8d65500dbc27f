"""scikit-learn's estimator checks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.utils import estimator_checks

import mvca_dask as md
from tests.estimators.simulated import mixtures

ESTIMATORS = [
    md.MVCA(),
    md.MVCA(solver="krylov"),
    md.PCA(2),
    md.PCA(2, solver="wide", scale=True, whiten=True),
    md.KernelECA(),
    md.KMeans(3),
    md.FuzzyCMeans(3),
    md.NMF(2),
    md.ConsensusNMF(2, 3),
    md.Unmixing(2),
    md.NMF(2, solver="mu", tol=1e-9, max_iter=300),
]

# The checks fit tiny random matrices, about which the estimators rightly warn.
pytestmark = pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")


def excused(estimator):
    if isinstance(estimator, md.KMeans | md.FuzzyCMeans | md.ConsensusNMF):
        reason = "starts are drawn by row; other tests set weights against repeated rows"
        return {
            f"check_sample_weight_equivalence_on_{kind}_data": reason
            for kind in ("dense", "sparse")
        }
    if isinstance(estimator, md.NMF) and estimator.solver == "mu":
        reason = "fit_transform gives the iterated W, and transform the best W"
        return dict.fromkeys(
            ["check_transformer_general", "check_transformer_data_not_an_array"], reason
        )
    return {}


@estimator_checks.parametrize_with_checks(ESTIMATORS, expected_failed_checks=excused)
def test_estimator_check(estimator, check):
    check(estimator)


def test_a_consensus_fits_weights_as_it_does_repeated_rows():
    X, repeats = mixtures(120, 10, 3, noise=0.1)[0], np.arange(120) % 4
    weighted = md.ConsensusNMF(3, 3, random_state=0).fit(X, sample_weight=repeats)
    repeated = md.ConsensusNMF(3, 3, random_state=0).fit(X.repeat(repeats, axis=0))
    assert_allclose(weighted.reconstruction_err_, repeated.reconstruction_err_, rtol=1e-5)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
    ],
)
def test_names_and_output_containers(estimator, check):
    check(type(estimator).__name__, estimator)
