"""Finding out, before a long fit, whether the workers can write its output."""

import glob
from contextlib import ExitStack
from typing import Any
from uuid import uuid4

from distributed import Client

from mvca_dask._core.errors import ClusterError
from mvca_dask._sources.location import Location


def check_shared_output(client: Client, output: Location) -> None:
    """Raise unless every worker can write beside the output, where this process sees it."""
    with ExitStack() as cleanup:
        with output.explaining("write"):
            files, path = output.filesystem()
            if output.local:  # The output's own folder may not exist yet.
                path = str(next(p for p in output.path.parents if p.exists()) / ".mvca-dask")
            folder = f"{path}.check-{uuid4().hex}"
            files.pipe_file(f"{folder}/driver", b"")
        cleanup.callback(files.rm, folder if output.local else glob.escape(folder), recursive=True)
        faults = client.run(_try_folder, files, folder, on_error="ignore")
    for worker, fault in faults.items():
        if fault:
            raise ClusterError(
                f"Worker {worker} cannot write the output ({fault}). Workers write their own "
                "rows: choose a shared file system or an object store that they may write to."
            )


def _try_folder(files: Any, folder: str) -> str:
    try:
        files.cat_file(f"{folder}/driver")
        files.pipe_file(f"{folder}/{uuid4().hex}", b"")
    except Exception as error:  # noqa: BLE001  Each file system has errors of its own.
        return type(error).__name__
    return ""
