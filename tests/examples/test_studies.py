import netCDF4  # noqa: F401  (it warns if it is first imported inside a test)
import pytest

from examples import sources, studies


def test_the_studies_run(real_data, tmp_path):
    studies.main([str(real_data), str(tmp_path)])
    assert float((tmp_path / "atlas.txt").read_text().split()[-1]) > 0.8
    assert "GNLY NKG7" in (tmp_path / "atlas.txt").read_text()
    assert float((tmp_path / "programmes.txt").read_text().split()[-1]) < 0.2
    assert "god christian" in (tmp_path / "text.txt").read_text()
    assert "45, 95, 3" in (tmp_path / "scenes.txt").read_text()


@pytest.mark.filterwarnings("ignore:These rows may not")
@pytest.mark.parametrize("step", [sources.unmix_samson, sources.compare_residuals])
def test_the_sources_run(real_data, step):
    for table in step(real_data)[1].values():
        assert ((table > 0) & (table <= 1)).all(axis=None)
