"""The store `code`: counts of words and word pairs in the sources of Linux, GCC and OpenJDK.

A row is a window of 16 lines of one file, and rows keep the sources' order. A word is a run of two
or more letters, split where camelCase turns upper, and cut to 12 letters. A term is a word, or two
that follow each other in a window. The columns are the terms that occur in most windows of every
eighth file, in alphabetical order. Building takes about 4 GB of memory.

A word is held as an integer with five bits for each letter, and a term as two such integers, of
which the second is 0 for a single word.
"""

import heapq
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numba
import numpy as np
import scipy.sparse as sp
from numba.typed import Dict
from numpy.typing import NDArray

from benchmarks.builders import debian
from benchmarks.builders.writing import csr_store, unseen

N_COLUMNS = 100_000
WINDOW_LINES = 16
MOST_LETTERS = 12
# A window with fewer distinct terms is left out.
LEAST_TERMS = 10
# Generated tables of registers, and translations.
SKIPPED_FOLDERS = ("/asic_reg/", "/po/")
FILES_AT_ONCE = 500
PAIR = numba.types.UniTuple(numba.int64, 2)

Term = tuple[int, int]


def build(path: Path) -> None:
    with (
        debian.unpacked("linux-source-6.1", "gcc-12-source", "openjdk-17-source") as root,
        tempfile.TemporaryFile() as spool,
    ):
        # The texts are read twice, and their archives are slow to decompress.
        sizes = [spool.write(text) for text in source_files(root) if is_text(text)]

        def texts() -> Iterator[bytes]:
            spool.seek(0)
            return map(spool.read, sizes)

        terms = commonest_terms(islice(texts(), 0, None, 8), N_COLUMNS)
        csr_store(path, count_terms(texts(), terms))


def source_files(root: Path) -> Iterator[bytes]:
    for name in ("linux-source-6.1.tar.xz", "gcc-12/gcc-12.2.0-dfsg.tar.xz"):
        with tarfile.open(root / "usr/src" / name) as archive:
            for member in archive:
                if member.isfile() and not any(part in member.name for part in SKIPPED_FOLDERS):
                    yield archive.extractfile(member).read()
    with zipfile.ZipFile(root / "usr/lib/jvm/openjdk-17/lib/src.zip") as archive:
        yield from map(archive.read, sorted(archive.namelist()))


def is_text(content: bytes) -> bool:
    return bool(content) and 0 not in content[:4096]


def commonest_terms(texts: Iterable[bytes], count: int) -> list[Term]:
    """Return the terms that occur in most windows, and in two at least, in alphabetical order."""
    tally = Dict.empty(PAIR, PAIR)
    for words, windows in _batches(texts):
        _count_windows(words, windows, tally)
    return sorted((term for _, term in heapq.nsmallest(count, _repeated(tally))), key=spelling)


def count_terms(texts: Iterable[bytes], terms: list[Term]) -> sp.csr_array:
    """Return a row of counts for each window that has enough terms and repeats no earlier one."""
    columns = Dict.empty(PAIR, numba.int32)
    for column, term in enumerate(terms):
        columns[term] = np.int32(column)
    parts, seen = [], set()
    for words, windows in _batches(texts):
        places = _locate(words, windows - windows[0], columns)
        shape = windows[-1] - windows[0] + 1, len(terms)
        counts = sp.csr_array((np.ones(len(places[0]), np.float32), places), shape)
        counts = counts[np.diff(counts.indptr) >= LEAST_TERMS]
        entries = np.column_stack([counts.indices, counts.data.astype(np.int32)])
        rows = (entries[start:stop] for start, stop in pairwise(counts.indptr.tolist()))
        parts.append(counts[unseen(rows, seen)])
    return sp.vstack(parts, format="csr")


def spelling(term: Term) -> str:
    def letters(word: int) -> str:
        shifts = reversed(range(0, word.bit_length(), 5))
        return "".join(chr(ord("a") - 1 + (word >> shift) % 32) for shift in shifts)

    return " ".join(letters(word) for word in term if word)


def _batches(texts: Iterable[bytes]) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield the words of many files, with the number of each one's window among all the files'."""
    texts, first = iter(texts), 0
    while batch := list(islice(texts, FILES_AT_ONCE)):
        words, windows = [], []
        for text in batch:
            found, lines = _words(np.frombuffer(text, np.uint8))
            if len(found):
                words.append(found)
                windows.append(first + lines // WINDOW_LINES)
                first = windows[-1][-1] + 1
        if words:
            yield np.concatenate(words), np.concatenate(windows)


@numba.njit
def _words(text: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
    """Return the words of a text, and the line of each."""
    words, lines = np.empty((2, len(text) // 2), np.int64)
    count = line = stop = 0
    while stop < len(text):
        start = stop
        # A word is any capitals, and then any small letters.
        while stop < len(text) and ord("A") <= text[stop] <= ord("Z"):
            stop += 1
        while stop < len(text) and ord("a") <= text[stop] <= ord("z"):
            stop += 1
        if stop == start:
            line += text[stop] == ord("\n")
            stop += 1
        elif stop - start >= 2:
            word = 0
            for place in range(start, min(stop, start + MOST_LETTERS)):
                word = 32 * word + text[place] % 32
            words[count], lines[count] = word, line
            count += 1
    return words[:count].copy(), lines[:count].copy()


@numba.njit
def _terms(words: NDArray, windows: NDArray) -> Iterator[tuple[Term, int]]:
    for place in range(len(words)):
        yield (words[place], 0), windows[place]
        if place > 0 and windows[place - 1] == windows[place]:
            yield (words[place - 1], words[place]), windows[place]


@numba.njit
def _count_windows(words: NDArray, windows: NDArray, tally: Any) -> None:
    """`tally` holds for each term its number of windows, and the last of them."""
    for term, window in _terms(words, windows):
        count, last = tally.get(term, (0, -1))
        if window != last:
            tally[term] = count + 1, window


@numba.njit
def _repeated(tally: Any) -> list[tuple[int, Term]]:
    """Negate the counts, so that the commonest terms sort first."""
    return [(-count, term) for term, (count, _) in tally.items() if count > 1]


@numba.njit
def _locate(words: NDArray, windows: NDArray, columns: Any) -> tuple[NDArray, NDArray]:
    """Return the row and the column of every occurrence of a term that has a column."""
    places, count = np.empty((2, 2 * len(words)), np.int32), 0
    for term, window in _terms(words, windows):
        column = columns.get(term, np.int32(-1))
        if column >= 0:
            places[0, count], places[1, count] = window, column
            count += 1
    return places[0, :count], places[1, :count]
