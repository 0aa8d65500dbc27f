"""The notebooks in examples/, each run in a real kernel."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
#: What each notebook's prose claims, as a last cell.
CLAIMS = {
    "tour": """
assert document_errors.loc["MVCA", "cosine"] < 0.02 < document_errors.loc["PCA", "cosine"]
assert (document_errors["euclidean"] > 0.2).all()
assert (digit_errors.loc["PCA"] < digit_errors.loc["MVCA"]).all()
""",
    "larger_than_memory": """
assert np.prod(matrix.shape) * matrix.dtype.itemsize > 2 * dask.utils.parse_bytes("32MB")
assert model.n_passes_ == 1
assert error < 0.01
""",
    "dynamic_pet": """
assert label_error < 0.25
assert blood_error < 0.25
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_clean_runs_quietly_and_shows_what_it_claims(path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))

    nbclient.NotebookClient(notebook, resources={"metadata": {"path": EXAMPLES}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert {"image/png", "text/html"} <= {kind for one in outputs for kind in one.get("data", {})}
