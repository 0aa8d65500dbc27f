"""Results as the manual shows them."""

import platform
import re
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

import dask
from dask.system import CPU_COUNT

from benchmarks import blas
from benchmarks.racing import Unavailable

LIBRARIES = (
    "mvca-dask", "dask", "zarr", "numpy", "scipy", "numba", "pandas", "scikit-learn",
    "scikit-learn-intelex", "faiss-cpu", "superkmeans", "scikit-fuzzy", "scanpy", "crest-sc",
    "pyplanc", "cnmf",
)  # fmt: skip


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def cells(table: str) -> list[list[str]]:
    lines = (line[1:-1] for line in table.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def publish(text: str, folder: Path | None, name: str) -> None:
    print(text)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def update(
    path: Path, header: Sequence[str], row: Sequence[str], names: Sequence[str]
) -> list[Sequence[str]]:
    """Put a row in a file's table, and return the rows, in the order of `names`.

    A row's first cell is its name. Earlier rows stay only if this machine measured them.
    """
    footer = f"\n{machine()}\n"
    earlier = path.read_text("utf-8") if path.exists() else ""
    kept = cells(earlier)[2:] if earlier.endswith(footer) else []
    by_name = {one[0]: one for one in [*kept, row]}
    rows = [by_name[name] for name in names if name in by_name]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(markdown(header, rows) + footer, encoding="utf-8")
    return rows


def measure_rows(
    entries: Mapping[str, Callable[[], Sequence[object]]],
    header: Sequence[str],
    options: Namespace,
    file_name: str,
) -> None:
    """Measure the rows that `--only` chooses, and write the table anew after each.

    A row that fails stops no other, but fails the run.
    """
    chosen = [name for name in entries if re.search(options.only, name)]
    if not chosen:
        sys.exit(f"No row's name matches {options.only!r}.")
    if options.list:
        print(*chosen, sep="\n")
        return
    print(*header, sep=" | ")
    failed = []
    for name in chosen:
        try:
            with dask.config.set({"mvca.progress": False}):
                row = [name, *map(str, entries[name]())]
        except Unavailable as lack:
            print(f"{name}: skipped, since it needs {lack}", flush=True)
            continue
        except Exception:  # noqa: BLE001 - the rows after it may have waited for an hour.
            traceback.print_exc()
            failed.append(name)
            continue
        print(*row, sep=" | ", flush=True)
        if options.output is not None:
            update(options.output / file_name, header, row, list(entries))
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}.")


@cache
def machine() -> str:
    described = Path("/proc/cpuinfo")
    found = described.exists() and re.search(r"model name\s*: (.*)", described.read_text())
    installed = {found.name: found.version for found in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed)
    cpu = found[1] if found else platform.processor()
    return (
        f"{CPU_COUNT} cores of {cpu}; Python {platform.python_version()}, {versions}. "
        f"OpenBLAS kernels: {blas.kernels()}."
    )
