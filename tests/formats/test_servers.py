"""A web server's passing failures are retried, and its lasting ones are not."""

import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import botocore.exceptions
import fsspec.config
import pytest
import s3fs.errors
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

from mvca_dask import InputError
from mvca_dask._sources import location


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        key = self.path.removeprefix("/x.zarr/")
        self.server.asked[key] += 1
        answer = next(self.server.answers.get(key, iter(())), None)
        if answer is None:
            super().do_GET()
        elif answer == "half":
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(b"half")
        elif answer != "silence":
            self.send_error(answer)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(location, "PAUSES", (0, 0, 0))


@pytest.fixture
def server(tmp_path, X):
    dataset = xr.Dataset({"x": (("a", "b"), X)}, {"b": range(7)})
    dataset.to_zarr(tmp_path / "x.zarr", zarr_format=2, encoding={"x": {"chunks": (5, 7)}})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.asked, server.answers = Counter(), {}
        server.url = f"http://me:secret@127.0.0.1:{server.server_port}/x.zarr"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("key", [".zmetadata", "x/.zarray", "b/0", "x/2.0"])
def test_passing_failures_of_any_request(server, X, stored, key):
    for answers in ([503, 429], ["silence", "half", 500]):
        server.answers[key] = iter(answers)
        assert_array_equal(stored(server.url), X)
        assert next(server.answers[key], None) is None


def test_each_chunk_has_its_own_tries(server, X, stored):
    server.answers = {f"x/{row}.0": iter([503] * 3) for row in range(5)}
    assert_array_equal(stored(server.url), X)
    assert server.asked["x/0.0"] == 4


@pytest.mark.parametrize("key", [".zmetadata", "x/2.0"])
@pytest.mark.parametrize(("status", "tries"), [(503, 4), (403, 1), (401, 1)])
def test_a_lasting_failure_is_named_without_the_key(server, stored, key, status, tries):
    server.answers[key] = iter([status] * 100)
    with pytest.raises(InputError, match=rf"x\.zarr.* could not be read.*: {status}") as refusal:
        stored(server.url)
    assert server.asked[key] == tries
    assert "secret" not in str(refusal.value)


def test_strict_needs_no_listing(server, X, stored):
    assert_array_equal(stored(server.url, strict=True), X)
    server.answers["x/2.0"] = iter([404])
    with pytest.raises(InputError, match=r"chunk x/2\.0 of .* is absent"):
        stored(server.url, strict=True)


def test_an_array_that_outgrew_the_consolidated_metadata_is_read_whole(server, tmp_path, X, stored):
    zarr.open_array(tmp_path / "x.zarr/x").append(X)
    assert stored(server.url).shape == (46, 7)


def test_no_global_setting_is_changed(server, stored):
    before = repr((fsspec.config.conf, zarr.config.to_dict()))
    stored(server.url, storage_options={"headers": {"X-Token": "secret"}})
    assert repr((fsspec.config.conf, zarr.config.to_dict())) == before


def s3_error(code, status):
    answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return botocore.exceptions.ClientError(answer, "GetObject")


@pytest.mark.parametrize(
    ("error", "tries"),
    [
        (s3_error("SlowDown", 503), 4),
        (s3fs.errors.translate_boto_error(s3_error("InternalError", 500)), 4),
        (s3fs.errors.translate_boto_error(s3_error("InvalidAccessKeyId", 403)), 1),
        (s3fs.errors.translate_boto_error(s3_error("InvalidRequest", 400)), 1),
        (botocore.exceptions.ReadTimeoutError(endpoint_url="http://127.0.0.1"), 4),
        (botocore.exceptions.EndpointConnectionError(endpoint_url="http://127.0.0.1"), 4),
        (TimeoutError(), 4),
    ],
    ids=repr,
)
def test_the_errors_of_an_object_store(error, tries):
    calls = []

    def fail():
        calls.append(None)
        raise error

    with pytest.raises(InputError, match="The rows could not be read"):
        location.retrying(fail, "The rows")
    assert len(calls) == tries


def test_a_fault_in_the_program_is_neither_retried_nor_disguised():
    with pytest.raises(ZeroDivisionError):
        location.retrying(lambda: 1 / 0, "The rows")
