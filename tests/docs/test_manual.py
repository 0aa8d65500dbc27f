import re
import subprocess
import sys
from pathlib import Path

import pytest

import mvca_dask as md

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_manual_builds_with_no_warning_and_lists_every_public_name(tmp_path):
    pytest.importorskip("sphinx")
    command = [sys.executable, "-m", "sphinx", "-W", "-q", ROOT / "docs", tmp_path]
    build = subprocess.run(command, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    page = (tmp_path / "api.html").read_text("utf-8")
    anchors = set(re.findall(r'id="(?:module-)?mvca_dask\.([\w.]+)"', page))
    public = {name for name in md.__all__ if name[0] != "_"}
    for module in ("plot", "extend"):
        public |= {f"{module}.{name}" for name in getattr(md, module).__all__}
    assert public - anchors == set()


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_a_front_page_links_to_files_that_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text("utf-8"))
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []
