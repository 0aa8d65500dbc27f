import json
import os
import signal
import subprocess
import sys
import uuid

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner

import mvca_dask as md
from mvca_dask._cli import main
from mvca_dask._storage import checkpoint
from tests.faults.harness import (
    N_COLUMNS,
    N_ROWS,
    START,
    assert_same_fit,
    between_iterations,
    in_a_process,
    kill,
    write_mixtures,
)
from tests.faults.test_two_writers import race

pytestmark = pytest.mark.integration

KEY, SECRET = "mvca-test-key", "mvca-test-secret"


@pytest.fixture
def options(service, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # Even a call that lost its options could then reach no other server.
    monkeypatch.setenv("AWS_ENDPOINT_URL", service("S3"))
    return {"endpoint_url": service("S3"), "key": KEY, "secret": SECRET}


@pytest.fixture
def s3(options):
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


@pytest.fixture
def bucket(s3, options):
    bucket = f"s3://test-{uuid.uuid4().hex}"
    s3.mkdir(bucket)
    write_mixtures(f"{bucket}/x.zarr", storage_options=options)
    return bucket


def environment(options):
    return {**os.environ, "MVCA_STORAGE_OPTIONS": json.dumps(options)}


def run_until_killed(text, variables, folder):
    os.environ.update(variables)
    os.chdir(folder)
    checkpoint.WORK_PER_SAVE = 0
    between_iterations(pytest.MonkeyPatch(), {6: kill})
    main(text.split())


def command(text, options, folder):
    return subprocess.Popen(
        [sys.executable, "-m", "mvca_dask", *text.split()],
        cwd=folder,
        env=environment(options),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_input_output_and_checkpoint_on_s3(bucket, s3, options, store, undisturbed, tmp_path):
    np.save(tmp_path / "start.npy", START)
    (tmp_path / "local.yaml").write_text("kind: local\nworkers: 2\n")
    fit = (
        f"fcm {bucket}/x.zarr -k 4 --m 1.5 --init start.npy --tol 0 --max-iter 12 "
        f"--checkpoint {bucket}/progress -o {bucket}/out.zarr"
    )
    assert in_a_process(run_until_killed, fit, environment(options), tmp_path) == -signal.SIGKILL
    assert not s3.exists(f"{bucket}/out.zarr")

    with command(f"{fit} --cluster local.yaml", options, tmp_path) as second:
        printed = second.communicate()[0]
    assert second.returncode == 0, printed
    model, expected = md.load(f"{bucket}/out.zarr", storage_options=options), undisturbed("fcm")
    assert_same_fit(model, expected)
    assert model.n_passes_ < expected.n_passes_
    saved = xr.open_zarr(f"{bucket}/out.zarr", storage_options=options)
    np.testing.assert_allclose(saved.memberships, expected.transform(store), atol=1e-8)
    # Objects, not folders: the server lists an emptied folder until it next sweeps them up.
    assert {name.split("/")[1] for name in s3.find(bucket)} == {"x.zarr", "progress", "out.zarr"}

    page = tmp_path / "report.html"
    arguments = ["report", f"{bucket}/out.zarr", f"--output={page}"]
    assert CliRunner().invoke(main, arguments, env=environment(options)).exit_code == 0

    everything = printed.encode() + page.read_bytes() + b"".join(s3.cat(s3.find(bucket)).values())
    assert SECRET.encode() not in everything
    assert KEY.encode() not in everything


def test_a_result_on_s3_is_replaced_only_when_asked(bucket, options, store):
    matrix, output = md.open_matrix(f"{bucket}/x.zarr", storage_options=options), f"{bucket}/o.zarr"
    md.PCA(3).fit(matrix).save(output, matrix, storage_options=options)
    later = md.MVCA(2).fit(matrix)
    with pytest.raises(md.InputError, match="exists"):
        later.save(output, matrix, storage_options=options)
    with pytest.raises(md.InputError, match="the input"):
        later.save(f"{bucket}/x.zarr", matrix, overwrite=True, storage_options=options)
    later.save(output, matrix, overwrite=True, storage_options=options)
    saved = xr.open_zarr(output, storage_options=options)
    np.testing.assert_allclose(saved.scores, later.transform(store), atol=1e-12)


def test_a_wrong_key_gets_one_message_that_does_not_show_it(bucket, options, tmp_path):
    wrong = {**options, "secret": "not-the-secret"}
    with command(f"pca {bucket}/x.zarr -k 2 -o out.zarr", wrong, tmp_path) as process:
        (message,) = process.communicate()[0].splitlines()
    assert process.returncode == 2
    assert f"{bucket}/x.zarr" in message
    assert "not-the-secret" not in message


def test_folders_that_outlive_their_objects_do_not_block_an_output(bucket, s3, options, store):
    output = f"{bucket}/o.zarr"
    models = [md.PCA(3).fit(store), md.KMeans(4, init=START).fit(store), md.MVCA(2).fit(store)]
    for model in models:
        model.save(output, store, overwrite=True, storage_options=options)
    s3.rm(s3.find(output))
    models[0].save(output, store, storage_options=options)
    saved = xr.open_zarr(output, storage_options=options)
    np.testing.assert_allclose(saved.scores, models[0].transform(store), atol=1e-12)


def test_the_keys_open_weights_and_priors_too(bucket, options, store, tmp_path):
    shapes = {"sample_weight": N_ROWS, "entry_weight": (N_ROWS, N_COLUMNS), "W": (N_ROWS, 4)}
    rng = np.random.default_rng(0)
    given = {name: rng.uniform(0.5, 2, shape) for name, shape in shapes.items()}
    fit = f"nmf {bucket}/x.zarr -k 4 --solver mu --max-iter 3 --tol 0 -o {tmp_path}/out.zarr"
    for name, values in given.items():
        zarr.create_array(f"{bucket}/{name}.zarr", data=values, storage_options=options)
        fit += f" --{name.replace('_', '-')} {bucket}/{name}.zarr"
    np.save(tmp_path / "start.npy", START)
    run = CliRunner().invoke(main, f"{fit} --H {tmp_path}/start.npy", env=environment(options))
    assert run.exit_code == 0, run.output

    expected = md.NMF(4, solver="mu", init="custom", max_iter=3, tol=0)
    scores = expected.fit_transform(store, H=START, **given)
    assert_same_fit(md.load(tmp_path / "out.zarr"), expected)
    np.testing.assert_allclose(xr.open_zarr(tmp_path / "out.zarr").scores, scores, rtol=1e-8)


def test_racing_processes_leave_the_whole_result_of_a_winner(bucket, s3, options):
    race("result", [f"{bucket}/{number}.zarr" for number in range(6)], storage_options=options)
    assert not [name for name in s3.find(bucket) if "/." in name]


def test_shards_of_embeddings_are_labelled_beside_their_ids(bucket, s3, options, tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)
    ids = [f"doc-{row}" for row in range(300)]
    for number, rows in enumerate(np.split(np.arange(300), 3)):
        with s3.open(f"{bucket}/tables/{number}.parquet", "wb") as file:
            pd.DataFrame({"id": np.take(ids, rows), "embedding": list(X[rows])}).to_parquet(file)
        with s3.open(f"{bucket}/arrays/{number}.npy", "wb") as file:
            np.save(file, X[rows])
    expected = md.KMeans(3, random_state=0).fit(X).labels_
    for shards in ("arrays/*.npy", "tables"):
        matrix = md.open_matrix(f"{bucket}/{shards}", storage_options=options)
        model = md.KMeans(3, random_state=0).fit(matrix)
        np.testing.assert_array_equal(model.predict(matrix), expected)
    model.export(tmp_path / "labels.parquet", matrix)
    table = pd.read_parquet(tmp_path / "labels.parquet").reset_index()
    assert table["id"].tolist() == ids
    assert table["labels"].tolist() == expected.tolist()
