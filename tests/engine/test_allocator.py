import platform
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.resident import peak_in
from tests.estimators.simulated import store


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_a_worker_reuses_memory_during_a_task(client):
    def page_faults():
        import resource

        import numpy as np

        from mvca_dask._engine.executors import reusing_memory

        def count():
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            for _ in range(50):
                np.ones(3 * 2**17)
            return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

        with reusing_memory:
            return count()

    pages = 3 * 2**20 // 4096
    assert client.submit(page_faults).result() < 3 * pages


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_ten_fits_in_threads_share_one_budget(tmp_path):
    X = np.random.default_rng(0).random((200_000, 64), dtype=np.float32)
    program = f"""
import concurrent.futures, pathlib, dask, psutil, mvca_dask as md
dask.config.set({{"mvca.memory": "64MB", "mvca.progress": False}})
path = {store(tmp_path, X, (8000, 64))!r}
def fit(matrix):
    md.KMeans(8, max_iter=2, random_state=0).fit(matrix)
fit(md.open_matrix(path)[:9000])
pathlib.Path("/proc/self/clear_refs").write_text("5")
print(psutil.Process().memory_info().rss)
with concurrent.futures.ThreadPoolExecutor(10) as threads:
    list(threads.map(fit, [path] * 10))
print(pathlib.Path("/proc/self/status").read_text())
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert peak_in(output) - int(output.split()[0]) < 64e6


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_a_new_process_reuses_the_memory_of_a_block_for_the_next(monkeypatch):
    # Starting a local cluster leaves this set in our environment, and it fixes glibc's thresholds.
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    program = """
import resource, dask, numpy as np
from mvca_dask.extend import open_passes
dask.config.set({"mvca.memory": "1GB"})
def page_faults(block):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(50):
        arrays = [np.ones(3 * 2**17) for _ in range(8)]
        del arrays
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
with open_passes(np.ones((2, 2))) as passes:
    print(passes.fold(page_faults))
"""
    pages = 8 * 3 * 2**20 // 4096
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 3 * pages
