"""Build the real matrices of the benchmarks from their public sources.

    python -m benchmarks.real FOLDER [--data DATA] [--only NAME ...]

It needs Debian's apt-get and dpkg-deb, and the peers extra. The stores `code` and `patches` take a
few minutes and about 1 GB of disk. DATA is the folder of real data that the tests use. Without it,
pbmc_facs comes from an R that has the package fastTopics, and Reuters is left out. The matrices
keep their makers' licences, so FOLDER gets a file of credits.
"""

import argparse
import gzip
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp

from benchmarks.builders import code, debian, patches
from benchmarks.races import rscript
from benchmarks.racing import Unavailable

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# In GCIDE, an entry's first line is not indented, and holds a pronunciation in backslashes.
HEADWORD = re.compile(r"\S.*\\")
# Square brackets hold etymologies and sources, such as [1913 Webster].
NOT_PROSE = re.compile(r"\[[^]]*]|\\[^\n\\]*\\")


def dictionary_entries(text: str) -> Iterator[str]:
    lines: list[str] = []
    for line in text.split("\n"):
        if lines and HEADWORD.match(line):
            yield NOT_PROSE.sub(" ", "\n".join(lines))
            lines = []
        lines.append(line)
    yield NOT_PROSE.sub(" ", "\n".join(lines))


def gcide(_: Path | None) -> sp.csr_array:
    from sklearn.feature_extraction.text import CountVectorizer

    with debian.unpacked("dict-gcide") as root:
        text = gzip.decompress((root / "usr/share/dictd/gcide.dict.dz").read_bytes())
    words = CountVectorizer(token_pattern="[a-z]{3,}", stop_words="english", min_df=5)
    counts = sp.csr_array(words.fit_transform(dictionary_entries(text.decode("latin-1"))))
    return counts[counts.sum(axis=1) > 0].astype(np.float32)


def fashion(_: Path | None) -> np.ndarray:
    parts = []
    with debian.unpacked("dataset-fashion-mnist") as root:
        for part in ("train", "t10k"):
            (path,) = root.rglob(f"{part}-images-idx3-ubyte.gz")
            content = gzip.decompress(path.read_bytes())
            _, count, height, width = np.frombuffer(content, ">i4", count=4)
            parts.append(np.frombuffer(content[16:], np.uint8).reshape(count, height * width))
    return np.vstack(parts, dtype=np.float32)


def minilm(_: Path | None) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download(ENCODER, "model.safetensors"))
    return tensors["embeddings.word_embeddings.weight"].astype(np.float32)


def pbmc_facs(data: Path | None) -> sp.csr_array:
    if data is None:
        return rscript.pbmc_facs().astype(np.float32)
    import anndata

    return sp.csr_array(anndata.read_h5ad(data / "singlecell/pbmc_facs.h5ad").X, dtype=np.float32)


def reuters(data: Path) -> sp.csr_array:
    return sp.csr_array(scipy.io.loadmat(data / "paper/Reuters21578.mat")["fea"], dtype=np.float32)


@dataclass(frozen=True)
class Origin:
    #: Takes the folder of real data and returns the matrix, or takes a store's path and writes it.
    build: Callable[[Any], Any]
    credit: str
    #: Whether it can be had only from the tests' folder of real data.
    from_data: bool = False
    is_store: bool = False


ORIGINS = {
    "gcide": Origin(
        gcide,
        "Word counts of the entries of the GNU Collaborative International Dictionary of English, "
        "from Debian's dict-gcide.",
    ),
    "fashion": Origin(
        fashion,
        "Fashion-MNIST, by Xiao, Rasul and Vollgraf of Zalando Research, from Debian's "
        "dataset-fashion-mnist.",
    ),
    "minilm": Origin(minilm, f"The token embeddings of {ENCODER}, from huggingface.co."),
    "pbmc_facs": Origin(
        pbmc_facs,
        "UMI counts of sorted blood cells, by Zheng et al. 2017 and 10x Genomics, as chosen for "
        "the R package fastTopics.",
    ),
    "Reuters": Origin(
        reuters, "Reuters-21578, by Reuters Ltd. and David Lewis, as prepared by Deng Cai.", True
    ),
    "code": Origin(
        code.build,
        "Words and word pairs of the sources of Linux 6.1 (GPL-2.0), GCC 12 (GPL-3.0 or later) and "
        "OpenJDK 17 (GPL-2.0 with the Classpath exception), from Debian's linux-source-6.1, "
        "gcc-12-source and openjdk-17-source.",
        is_store=True,
    ),
    "patches": Origin(
        patches.build,
        "Patches of the photographs in Debian's lomiri-wallpapers-16.04, mate-backgrounds and "
        "plasma-workspace-wallpapers, whose copyright files name the photographers and licences.",
        is_store=True,
    ),
}


def save(matrix: Any, stem: Path) -> None:
    if sp.issparse(matrix):
        matrix.sort_indices()
        sp.save_npz(f"{stem}.npz", matrix, compressed=False)
    else:
        np.save(f"{stem}.npy", matrix)


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Write under another name first, so that an interrupted run leaves nothing at `path`."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        write(Path(folder, path.name))
        if path.is_dir():
            shutil.rmtree(path)
        Path(folder, path.name).rename(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, help="for Reuters and pbmc_facs")
    parser.add_argument("--only", nargs="+", choices=ORIGINS, default=ORIGINS)
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    credits = "".join(f"- {name}: {origin.credit}\n" for name, origin in ORIGINS.items())
    (options.folder / "CREDITS.md").write_text(credits, "utf-8")
    for name in options.only:
        origin = ORIGINS[name]
        if origin.is_store:
            write_whole(options.folder / f"{name}.zarr", origin.build)
            print(f"{name}: written to {name}.zarr")
            continue
        if origin.from_data and options.data is None:
            print(f"{name}: skipped, since it needs --data")
            continue
        try:
            matrix = origin.build(options.data)
        except Unavailable as lack:
            print(f"{name}: skipped, since it needs --data or {lack}")
        else:
            save(matrix, options.folder / name)
            print(f"{name}: {matrix.shape[0]:,}×{matrix.shape[1]:,} {matrix.dtype}")


if __name__ == "__main__":
    main()
