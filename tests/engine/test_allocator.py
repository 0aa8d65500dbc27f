import platform

import pytest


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
