"""Give every entrant the best BLAS kernel that the CPU can run. OpenBLAS chooses as it loads."""

import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest import mock

from threadpoolctl import threadpool_info

# Some machines set these for every process. A kernel without AVX-512 can halve a peer's speed.
PINS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
AVX512 = {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}


def restart_unpinned() -> None:
    """If the environment pins OpenBLAS, replace this process by the same command without that."""
    unpinned = {name: value for name, value in os.environ.items() if name not in PINS}
    if len(unpinned) < len(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], unpinned)


def best_kernel(cpuinfo: str) -> str | None:
    """Name the best kernel that OpenBLAS 0.3.15 has for the CPU that /proc/cpuinfo describes."""
    words = set(cpuinfo.split())
    if words >= AVX512:
        return "SkylakeX"
    if "avx2" in words:
        return "Zen" if "AuthenticAMD" in words else "Haswell"
    return None


def import_faiss() -> ModuleType:
    """faiss ships OpenBLAS 0.3.15, which falls back to a slow kernel on a CPU newer than itself."""
    # NumPy's and SciPy's own copies know the CPU, so they must load first.
    import_module("scipy.linalg")
    described = Path("/proc/cpuinfo")
    kernel = best_kernel(described.read_text()) if described.exists() else None
    with mock.patch.dict(os.environ, {"OPENBLAS_CORETYPE": kernel} if kernel else {}):
        return import_module("faiss")


def kernels() -> str:
    """Name the kernel of each OpenBLAS in this process, after the package that ships it."""
    import_module("scipy.linalg")
    found = {
        f"{Path(library['filepath']).parent.name.removesuffix('.libs')} {library['architecture']}"
        for library in threadpool_info()
        if library["internal_api"] == "openblas"
    }
    return ", ".join(sorted(found)) or "none"
