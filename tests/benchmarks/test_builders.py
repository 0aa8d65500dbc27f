"""The builders of the large stores, against plain Python on small simulated inputs."""

import re
from collections import Counter
from itertools import pairwise

import anndata
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal

from benchmarks.builders import code, patches, writing


def windows_of(text):
    lines = text.split("\n")
    for start in range(0, len(lines), 16):
        runs = re.findall("[A-Z]+[a-z]*|[a-z]+", "\n".join(lines[start : start + 16]))
        words = [run.lower()[:12] for run in runs if len(run) > 1]
        yield Counter(words + [" ".join(pair) for pair in pairwise(words)])


@pytest.mark.slow
def test_windows_of_source_code_are_counted(monkeypatch):
    monkeypatch.setattr(code, "FILES_AT_ONCE", 2)
    rng = np.random.default_rng(0)
    pieces = ["int ", "getHTTPName", "x", "_", "internationalisation ", "é", "IO2", "\n", ";\n"]
    texts = ["".join(rng.choice(pieces, size)) for size in (900, 3, 500, 200)]
    texts += ["1", "2", texts[2]]
    windows = [window for text in texts for window in windows_of(text)]
    frequency = Counter(term for window in windows for term in window)

    terms = code.commonest_terms([text.encode() for text in texts], 20)
    names = [code.spelling(term) for term in terms]
    assert names == sorted(names)
    assert sorted(frequency[name] for name in names) == sorted(frequency.values())[-20:]

    rows = [tuple(window[name] for name in names) for window in windows]
    expected = [row for row in dict.fromkeys(rows) if np.count_nonzero(row) >= 10]
    assert 5 < len(expected) < len(set(rows)) < len(rows)
    counts = code.count_terms([text.encode() for text in texts], terms)
    assert_array_equal(counts.toarray(), expected)


def test_each_patch_is_written_once_in_order(tmp_path):
    first, second = np.random.default_rng(0).integers(256, size=(2, 30, 40, 3), dtype=np.uint8)
    patches.write_patches(tmp_path / "patches.zarr", [first, second, first[9:]])
    expected = [
        image[top : top + 16, left : left + 16].ravel()
        for image in (first, second)
        for top in (0, 9)
        for left in (0, 9, 18)
    ]
    assert_array_equal(zarr.open_array(tmp_path / "patches.zarr")[:], expected)


def test_anndata_reads_a_sparse_store(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "CHUNK_ENTRIES", 31)
    X = sp.random_array((40, 12), density=0.5, format="csr", rng=0)
    store = writing.csr_store(tmp_path / "rows.zarr", X)
    assert_array_equal(anndata.io.read_elem(zarr.open_group(store)).toarray(), X.toarray())
