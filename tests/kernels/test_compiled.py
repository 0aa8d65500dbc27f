import os
import shutil
import subprocess
import sys
from pathlib import Path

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
