import sys

import pytest

from benchmarks import convert_memory


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.slow
def test_the_benchmark_runs_and_checks_its_stores(tmp_path, capsys):
    assert convert_memory.main(["--size", "2MB", "--folder", str(tmp_path)]) == 0
    assert "| Matrix Market | " in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
