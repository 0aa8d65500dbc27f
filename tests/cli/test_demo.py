from pathlib import Path

import pytest

import mvca_dask as md


@pytest.mark.slow
def test_the_demo_runs_five_methods_and_writes_a_report(run):
    result = run("demo -o tour")
    assert "Warning" not in result.stderr
    for name in ("mvca", "pca", "nmf", "kmeans", "fcm"):
        assert f"{type(md.load(f'tour/{name}.zarr')).__name__} of 1,797 rows" in result.stdout
    assert "Mean vector component analysis" in Path("tour/report.html").read_text()

    run("report tour/kmeans.zarr -o kmeans.html")
    assert "k-means" in Path("kmeans.html").read_text()
    assert "--overwrite" in run("report tour/kmeans.zarr -o kmeans.html", status=2).stderr
