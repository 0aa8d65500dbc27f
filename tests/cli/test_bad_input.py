from pathlib import Path

import numpy as np
import pytest

import mvca_dask as md


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def files(run, X):
    np.save("narrow.npy", X[:, :4])
    np.save("empty.npy", X[:0])
    np.save("negative.npy", -X)
    np.save("nan.npy", np.where(X[7, 2] == X, np.nan, X))
    Path("photos").mkdir()
    Path("photos/cat.jpg").write_text("mine")
    Path("mine.csv").write_text("1,2\n3,4\n")
    Path("typo.yaml").write_text("kind: local\nwokers: 2\n")
    md.PCA(2).fit(X).save("model.zarr", X)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("pca absent.zarr -k 2 -o out.zarr", "absent.zarr"),
        ("pca photos -k 2 -o out.zarr", "photos"),
        ("pca nan.npy -k 2 -o out.zarr", "row 7, column 2"),
        ("pca empty.npy -k 2 -o out.zarr", "n_samples=0"),
        ("pca x.zarr -k 7 -o out.zarr", "n_components"),
        ("pca x.zarr -k 0 -o out.zarr", "n_components"),
        ("pca x.zarr -k 2 -o out.zarr --seed -1", "random_state"),
        ("pca x.zarr -k 2 -o out.zarr --memory lots", "'lots'"),
        ("pca x.zarr -k 2 -o out.zarr --disk lots", "mvca.disk"),
        ("pca x.zarr -k 2 -o out.zarr --memory 1kB", "--memory"),
        ("pca x.zarr -k 2 -o out.zarr --features 5", "5"),
        ("pca x.zarr -k 2 -o out.zarr --sample-weight narrow.npy", "sample_weight"),
        ("pca x.zarr -k 2 -o out.zarr --cluster typo.yaml", "'workers'"),
        ("pca x.zarr -k 2 -o out.zarr --cluster typo.yaml --scheduler x", "not both"),
        ("nmf negative.npy -k 2 -o out.zarr", "row 0, column 0"),
        ("nmf x.zarr -k 2 -o out.zarr --H narrow.npy", "H"),
        ("nmf x.zarr -k 2 -o out.zarr --beta-loss nope", "beta_loss"),
        ("nmf x.zarr -k 2 -o out.zarr --feature-weight duration", "sidecar"),
        ("keca x.zarr -k 2 -o out.zarr --kernel nope", "kernel"),
        ("fcm x.zarr -k 2 -o out.zarr --m 1", "m"),
        ("fcm x.zarr -k 2 -o out.zarr --m nan", "m"),
        ("kmeans x.zarr -k 301 -o out.zarr", "n_clusters"),
        ("kmeans x.zarr -k 2 -o out.zarr --init kmeans++", "k-means++"),
        ("sweep kmeans x.zarr -k 0-3", "k"),
        ("apply model.zarr narrow.npy -o out.zarr", "4 features"),
        ("apply x.zarr x.zarr -o out.zarr", "not a result"),
        ("pca x.zarr -k 2", "-o or --export"),
        ("pca x.zarr -k 2 --export a.csv --model-only", "without -o"),
        ("pca x.zarr -k 2 --output=", "--output is empty"),
        ("pca x.zarr -k 2 -o out.zarr --cluster=", "--cluster is empty"),
        ("pca x.zarr -k 2 -o out.zarr --export=", "--export is empty"),
        ("pca x.zarr -k 2 -o out.zarr --scheduler node1", "a host and a port"),
        ("apply model.zarr x.zarr", "-o or --export"),
        ("apply model.zarr x.zarr -o out.zarr --entry-weight x.zarr", "for NMF"),
        ("apply model.zarr x.zarr -o model.zarr --overwrite", "the input"),
        ("info absent.zarr", "absent.zarr"),
        ("convert absent.csv -o out.zarr", "absent.csv"),
        ("convert mine.csv -o photos --overwrite", "never replaced"),
        ("report x.zarr -o page.html", "not a result"),
        ("demo -o photos", "not empty"),
        ("demo -o mine.csv/tour", "Cannot write"),
        # The input is bad too, which only the fit would find: the output is checked first.
        ("pca nan.npy -k 2 -o model.zarr", "--overwrite"),
        ("pca nan.npy -k 2 -o photos --overwrite", "never replaced"),
        ("pca nan.npy -k 2 -o nan.npy --overwrite", "the input"),
        ("pca nan.npy -k 2 -o mine.csv/out.zarr", "not a folder"),
        ("pca nan.npy -k 2 -o scores.csv", "--export"),
        ("pca nan.npy -k 2 -o out.zarr --export mine.csv", "--overwrite"),
        ("pca nan.npy -k 2 -o out.zarr --export scores.xlsx", ".parquet"),
        ("pca nan.npy -k 2 -o out.zarr --export scores.nii", "NIfTI"),
        ("pca nan.npy -k 2 -o out.zarr --export-components mine.csv", "--overwrite"),
        ("pca nan.npy -k 2 -o out.zarr --export a.csv --export-components a.csv", "overlap"),
        ("pca nan.npy -k 2 -o out.zarr --checkpoint out.zarr/progress", "overlap"),
        ("pca nan.npy -k 2 -o out.zarr --mask mine.csv --export mine.csv --overwrite", "the input"),
    ],
)
def test_bad_input_gets_one_message_and_harms_nothing(run, files, command, cause):
    before = contents()
    message = run(command, status=2).stderr
    assert message.startswith("Error: ")
    assert message.count("Error: ") == 1
    assert cause in message
    assert contents() == before


@pytest.mark.parametrize(
    "command", ["pca x.zarr -o out.zarr", "sweep nmf x.zarr", "convert x.zarr", "report x.zarr"]
)
def test_a_required_flag_is_required(run, X, command):
    assert "Missing option" in run(command, status=2).stderr


def test_wrong_storage_options_are_not_echoed(run, X):
    message = run("info x.zarr --storage-options", "{secret: hunter2}", status=2).stderr
    assert "JSON object" in message
    assert "hunter2" not in message


def test_overwrite_replaces_an_earlier_result(run, files):
    run("kmeans x.zarr -k 3 -o model.zarr --overwrite")
    assert isinstance(md.load("model.zarr"), md.KMeans)
