"""Write a file or a new folder under a hidden name, and give it its own only when it is whole."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import Location
from mvca_dask._storage.folder import Folder, Lock, put_in_place


def check_apart(output: Location, inputs: Iterable[Location]) -> None:
    for source in inputs:
        if output.contains(source) or source.contains(output):
            raise InputError(
                f"The output {output} would replace or alter the input {source}. "
                "Choose another output."
            )


def check_absent(output: object, *, exists: bool, overwrite: bool) -> None:
    if exists and not overwrite:
        raise InputError(f"{output} exists. Pass overwrite (--overwrite) to replace it.")


def check_file(target: Path, *, overwrite: bool, inputs: Iterable[Location] = ()) -> None:
    """Refuse to write a file over an input or a folder, or unasked over another file."""
    check_apart(Location(str(target)), inputs)
    if target.is_dir():
        raise InputError(f"{target} is a folder, which a file never replaces.")
    check_absent(target, exists=target.exists(), overwrite=overwrite)


@contextmanager
def writing_file(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield where to write a file, which takes the target's place as the block ends."""
    with staged(target) as path:
        check_file(target, overwrite=overwrite)
        yield path


def staging_folder(target: Path) -> Path:
    """Return the hidden folder. It is beside the target, as a rename cannot cross file systems."""
    return target.with_name(f".{target.name}.unfinished")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Give one writer at a time a path in an empty folder. What it puts there becomes `target`."""
    folder = staging_folder(target)
    try:
        with Lock(Folder(Location(str(folder))), target) as lock:
            for abandoned in folder.glob("writer-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            # A new name, since the tasks of a dead writer may still be writing to the old one.
            own = folder / f"writer-{uuid.uuid4().hex[:8]}"
            own.mkdir()
            try:
                yield own / target.name
                lock.check()
                if (own / target.name).exists():
                    put_in_place(own / target.name, target)
            finally:
                shutil.rmtree(own, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}.") from error
    finally:
        with suppress(OSError):  # Another writer is in it.
            folder.rmdir()
