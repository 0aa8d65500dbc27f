import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mvca_dask._kernels import compiled

KERNEL = """
from mvca_dask.compiled import kernel
from mvca_dask.helper import factor

@kernel
def scaled(x):
    return factor() * x
"""
HELPER = """
from mvca_dask.compiled import inlined

@inlined
def factor():
    return {}
"""


def test_an_upgrade_of_a_helper_in_another_file_runs_the_new_code(tmp_path):
    package = tmp_path / "mvca_dask"
    package.mkdir()
    shutil.copy(compiled.__file__, package)
    (package / "__init__.py").touch()
    (package / "user.py").write_text(KERNEL)
    command = [sys.executable, "-c", "from mvca_dask.user import scaled; print(scaled(5))"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for factor in (2, 30):
        (package / "helper.py").write_text(HELPER.format(factor))
        assert int(subprocess.check_output(command, cwd=tmp_path, env=environment)) == 5 * factor
    assert list(Path(tmp_path, "cache").rglob("*.nbc"))


NESTED = """
from mvca_dask.compiled import kernel

@kernel
def doubled(x):
    return 2 * x

@kernel
def outer(x):
    return doubled(x) + 1
"""
FULL_DISK = (
    "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); "
    "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs a limit on the size of files")
def test_kernels_run_whatever_is_wrong_with_their_cache(tmp_path):
    package, cache = tmp_path / "mvca_dask", tmp_path / "cache"
    package.mkdir()
    shutil.copy(compiled.__file__, package)
    (package / "__init__.py").touch()
    (package / "user.py").write_text(NESTED)

    def n_loaded(before=""):
        call = "from mvca_dask.user import outer; print(outer(5), len(outer.stats.cache_hits))"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
        command = [sys.executable, "-B", "-c", before + call]
        value, hits = subprocess.check_output(command, cwd=tmp_path, env=environment).split()
        assert int(value) == 11
        return int(hits)

    assert (n_loaded(FULL_DISK), n_loaded()) == (0, 0)
    for pattern, length in (("*.nbi", 0), ("*.nbc", 50)):
        for file in cache.rglob(pattern):
            file.write_bytes(file.read_bytes()[:length])
        assert (n_loaded(), n_loaded()) == (0, 0)
    assert n_loaded() == 1
