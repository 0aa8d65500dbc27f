import base64
import json
import re
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from xml.etree import ElementTree

import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from click.testing import CliRunner
from matplotlib import pyplot

import mvca_dask as md
from mvca_dask._cli import main
from mvca_dask._report import write_report

RNG = np.random.default_rng(0)
ROWS = np.repeat(5 * np.eye(2, 6), 30, axis=0) + RNG.random((60, 6))
NAMES = ["<script>alert(1)</script>", "{{ 7 * 7 }}", "$\\bad$", "数据", "a\x01b", "&amp;"]
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


def figures(page):
    """Return the words in each figure, by its title."""
    found = re.findall(
        r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)"', page.read_text("utf-8")
    )
    trees = {title: ElementTree.fromstring(base64.b64decode(image)) for title, image in found}
    return {
        title: ["".join(text.itertext()) for text in tree.findall(".//{*}text")]
        for title, tree in trees.items()
    }


def report_on(model, X, folder, rows=True):
    model.fit(X).save(folder / "out.zarr", X if rows else None)
    write_report(folder / "out.zarr", folder / "report.html")
    return folder / "report.html"


def report_by_commands(folder, *fit):
    result, page = folder / "out.zarr", folder / "report.html"
    for command in ([*fit, "-o", result], ["report", result, "-o", page]):
        run = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
        assert run.exit_code == 0, run.output
    return page


@pytest.mark.parametrize("rows", [True, False])
@pytest.mark.parametrize(
    ("model", "always", "with_rows"),
    [
        (md.MVCA(2), {"Spectrum", "Components"}, {"Scores"}),
        (md.PCA(1), {"Spectrum", "Components"}, set()),
        (md.KernelECA(2), {"Spectrum"}, {"Scores"}),
        (md.NMF(2, tol=0, max_iter=3), {"Components", "Convergence"}, {"Scores"}),
        (
            md.KMeans(2, init=ROWS[:2], tol=0, max_iter=3),
            {"Centres", "Convergence"},
            {"Cluster sizes"},
        ),
        (md.FuzzyCMeans(2, tol=0, max_iter=3), {"Centres", "Convergence"}, {"Cluster sizes"}),
    ],
    ids=["mvca", "pca", "keca", "nmf", "kmeans", "fcm"],
)
def test_each_method_gets_the_figures_that_suit_it(tmp_path, model, always, with_rows, rows):
    before = pyplot.get_fignums()
    page = report_on(model, ROWS, tmp_path, rows)
    assert set(figures(page)) == (always | with_rows if rows else always)
    assert ("saved without its rows" in page.read_text("utf-8")) != rows
    assert pyplot.get_fignums() == before


def test_a_table_reaches_a_report_from_the_command_line(tmp_path):
    pd.DataFrame(ROWS, columns=list("abcdef")).to_csv(tmp_path / "table.csv", index=False)
    page = report_by_commands(tmp_path, "kmeans", tmp_path / "table.csv", "-k", 2, "--log1p")
    assert set("abcdef") < set(figures(page)["Centres"])
    assert figures(page)["Cluster sizes"].count("30") >= 2
    assert "table.csv" in page.read_text("utf-8")
    assert "log(1 + x)" in page.read_text("utf-8")


def test_word_counts_reach_a_report_from_the_command_line(tmp_path):
    counts = RNG.poisson(0.05, (40, 300))
    counts[:, 123] += 9
    scipy.io.mmwrite(tmp_path / "counts.mtx", sp.coo_array(counts))
    fit = "mvca", tmp_path / "counts.mtx", "-k", 2
    assert "column 123" in figures(report_by_commands(tmp_path / "bare", *fit))["Components"]
    (tmp_path / "counts.columns.txt").write_text("".join(f"word{i}\n" for i in range(300)))
    assert "word123" in figures(report_by_commands(tmp_path / "named", *fit))["Components"]


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        return super().send_head() if self.headers["Token"] == "sesame" else self.send_error(403)


def test_storage_options_open_the_result_and_stay_off_the_page(tmp_path):
    md.PCA(2).fit(ROWS).save(tmp_path / "out.zarr", ROWS)
    page = tmp_path / "report.html"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path)) as server:
        Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/out.zarr"
            with pytest.raises(md.InputError):
                write_report(url, page)
            write_report(url, page, storage_options={"headers": {"Token": "sesame"}})
        finally:
            server.shutdown()
    assert "Scores" in figures(page)
    assert "sesame" not in page.read_text("utf-8")


def test_a_masked_scan_reaches_a_report_from_the_command_line(tmp_path):
    scan, mask = tmp_path / "sub_pet.nii.gz", tmp_path / "mask.nii.gz"
    inside = np.zeros((4, 3, 5), np.uint8)
    inside[:, :, 0] = inside[0, 0, 1] = 1
    nibabel.save(nibabel.Nifti1Image(ROWS.reshape(4, 3, 5, 6), np.eye(4)), scan)
    nibabel.save(nibabel.Nifti1Image(inside, np.eye(4)), mask)
    timing = {"FrameTimesStart": list(range(0, 360, 60)), "FrameDuration": [60] * 6}
    (tmp_path / "sub_pet.json").write_text(json.dumps(timing))
    page = report_by_commands(tmp_path, "fcm", scan, "--mask", mask, "-k", 2)
    assert "time (min)" in figures(page)["Centres"]
    assert "z = 0" in figures(page)["Label map"]
    assert "cluster 1, z = 0" in figures(page)["Membership maps"]
    assert "13 of 60" in page.read_text("utf-8")


def test_a_stack_of_images_gets_images(tmp_path):
    matrix = md.open_matrix(ROWS.reshape(60, 2, 3), features=(1, 2))
    page = report_on(md.PCA(2), matrix, tmp_path)
    assert "in the source&#39;s shape" in page.read_text("utf-8")
    assert "component 1" in figures(page)["Components"]


def test_nothing_is_replaced_unasked_or_by_a_report_that_fails(tmp_path):
    page, result = report_on(md.KernelECA(2), ROWS, tmp_path), tmp_path / "out.zarr"
    page.write_text("earlier")
    (tmp_path / "folder.html").mkdir()
    for output, overwrite, message in [
        (page, False, "--overwrite"),
        (tmp_path / "data.csv", True, "ending in .html"),
        (tmp_path / "folder.html", True, "is a folder"),
        (result / "inside.html", True, "alter the input"),
        (page / "below.html", True, "Cannot write"),
    ]:
        with pytest.raises(md.InputError, match=message):
            write_report(result, output, overwrite=overwrite)
    with pytest.raises(md.InputError, match="does not exist"):
        write_report(tmp_path / "absent.zarr", page, overwrite=True)
    assert page.read_text() == "earlier"
    write_report(result, page, overwrite=True)
    assert "Spectrum" in figures(page)
    assert {path.name for path in tmp_path.iterdir()} == {"out.zarr", "report.html", "folder.html"}


@pytest.mark.slow
def test_a_browser_shows_the_figures_and_names_with_no_error_and_no_request(tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright

    with pytest.warns(md.FitWarning):
        report = report_on(
            md.NMF(2, max_iter=2, tol=1e-15), pd.DataFrame(ROWS, columns=NAMES), tmp_path
        )
    assert {*NAMES[:4], "a\\x01b", "&amp;"} < set(figures(report)["Components"])

    complaints, requests = [], []
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{service}" for service in QUIET)]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 400, "height": 800})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: complaints.append(str(happening)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        widths = page.evaluate("[...document.images].map(image => [image.alt, image.naturalWidth])")
        text, n_scripts = page.inner_text("body"), page.locator("script").count()
        overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")
        browser.close()

    assert [title for title, width in widths if width > 200] == [
        "Components",
        "Scores",
        "Convergence",
    ]
    assert NAMES[0] in text
    assert NAMES[1] in text
    assert "had not converged" in text
    assert (n_scripts, complaints) == (0, [])
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert overflow <= 0
