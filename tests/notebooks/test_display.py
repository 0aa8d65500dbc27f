import re

import numpy as np
import pandas as pd
import pytest
import sklearn
from IPython.core.formatters import DisplayFormatter

import mvca_dask as md

TABLE = pd.DataFrame([[9.0, 1.0], [-9.0, 1.0], [0.0, 1.0]], columns=["wide", "<b>steady</b>"])


def shown(model):
    return DisplayFormatter().format(model)[0]


def test_a_fitted_model_shows_what_it_found_and_names_stay_text():
    html = shown(md.MVCA(1).fit(TABLE))["text/html"]
    row = ["0", "2", "1", "1", "100%", "&lt;b&gt;steady&lt;/b&gt;"]
    assert "".join(f"<td>{cell}</td>" for cell in row) in re.sub(r">\s+<", "><", html)


def test_a_share_just_short_of_all_does_not_read_as_all():
    model = md.MVCA(1).fit(np.array([[30.0, 0.0], [30.0, 0.0], [10.0, 1.0]]))
    assert 0.9999 < model.mean_vector_ratio_[0] < 1
    assert "<td>99.99" in shown(model)["text/html"]


@pytest.mark.parametrize("kind", [md.PCA, md.KernelECA, md.NMF, md.KMeans, md.FuzzyCMeans])
def test_every_estimator_has_a_summary_once_fitted(kind):
    model = kind(2, random_state=0)
    assert "passes over the rows" not in shown(model)["text/html"]
    assert "passes over the rows" in shown(model.fit(TABLE.abs()))["text/html"]


def test_warnings_are_shown_and_a_long_table_is_cut():
    with pytest.warns(md.FitWarning):
        html = shown(md.MVCA(20).fit(np.vstack([np.eye(20), -np.eye(20)])))["text/html"]
    assert "and 8 more" in html
    assert "The mean of the rows is zero" in html


def test_scikit_learns_setting_for_plain_text_is_honoured():
    with sklearn.config_context(display="text"):
        assert shown(md.PCA(1).fit(TABLE)) == {"text/plain": "PCA(n_components=1)"}
