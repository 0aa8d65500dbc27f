"""A damaged table is refused by its file's name, or else gives exactly what was saved."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from mvca_dask import InputError, open_matrix

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))


def refusals(source, file, contents):
    """Count the contents that are refused. Any other must be read as if it were whole."""
    count = 0
    for content in contents:
        file.write_bytes(content)
        try:
            values = open_matrix(source)._dataset.source.read(slice(None))
        except InputError as error:
            message = str(error)
        else:
            np.testing.assert_array_equal(values[-len(FRAME) :], FRAME)
            continue
        assert file.name in message
        count += 1
    return count


def flipped(whole, places, rng):
    for place in places:
        yield whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :]


@pytest.mark.parametrize("packing", ["gz", "bz2", "xz"])
def test_compressed_text(tmp_path, rng, packing):
    FRAME.to_csv(path := tmp_path / f"t.csv.{packing}", index=False)
    whole = path.read_bytes()
    lengths = [0, len(whole) - 1, *rng.integers(len(whole), size=15)]
    assert refusals(path, path, (whole[:length] for length in lengths)) == len(lengths)
    # A gzip header's name and date have no checksum, and change no value.
    assert refusals(path, path, flipped(whole, rng.integers(len(whole), size=40), rng)) > 35


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_file_in_a_parquet_folder(tmp_path, rng, compression):
    (folder := tmp_path / "t.parquet").mkdir()
    for path in (folder / "first.parquet", folder / "second.parquet"):
        FRAME.to_parquet(path, compression=compression, write_page_checksum=True)
    whole = path.read_bytes()
    lengths = [0, len(whole) - 1, *rng.integers(len(whole), size=15)]
    assert refusals(folder, path, (whole[:length] for length in lengths)) == len(lengths)
    path.write_bytes(whole)
    pages = len(whole) - 8 - pq.read_metadata(path).serialized_size
    assert refusals(folder, path, flipped(whole, rng.integers(pages, size=60), rng)) > 40


def test_a_parquet_file_that_is_replaced_after_opening(tmp_path):
    FRAME.to_parquet(path := tmp_path / "t.parquet")
    source = open_matrix(path)._dataset.source
    FRAME[:30].to_parquet(path)
    with pytest.raises(InputError, match="has changed"):
        source.read(slice(0, 5))
