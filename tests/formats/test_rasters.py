"""GeoTIFF, ENVI and other TIFF, against what rasterio, Spectral Python and tifffile read."""

import gzip
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import Affine
from rasterio.control import GroundControlPoint
from spectral.io import envi

import mvca_dask as md
from mvca_dask._formats import rasters
from mvca_dask._storage.convert import convert
from mvca_dask._storage.exports import export_rows

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore:line buffering", "ignore::PendingDeprecationWarning"
)

CUBE = np.random.default_rng(0).integers(1, 120, (5, 37, 41)).astype(np.int16)
PIXELS = CUBE.reshape(5, -1).T
GRID = {"crs": "EPSG:32633", "transform": Affine(30, 0, 5e5, 0, -30, 4e6)}
DEGREES = {"crs": "EPSG:4326", "transform": Affine(1e-4, 0, 10, 0, -1e-4, 50)}
TILES = {"tiled": True, "blockxsize": 16, "blockysize": 16}
GAINS = {"scales": (0.5, 1, 2, 1e-4, 3), "offsets": (0, 1, -2, 0, 100)}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rasters, "_PIECE_BYTES", 6000)


def write(name, cube=CUBE, declared=(), mask=None, **options):
    count, height, width = cube.shape
    driver = "GTiff" if name.endswith(".tif") else "ENVI"
    layout = {"count": count, "height": height, "width": width, "dtype": cube.dtype}
    with rasterio.open(name, "w", driver=driver, **layout, **GRID | options) as scene:
        scene.write(cube)
        for key, value in dict(declared).items():
            setattr(scene, key, value)
        if mask is not None:
            scene.write_mask(mask)
    return name


def by_rasterio(name):
    with rasterio.open(name) as scene:
        bands = scene.read(masked=True).astype(float).filled(np.nan)
        return bands.reshape(len(bands), -1).T * scene.scales + scene.offsets


def assert_reads(name, expected, **options):
    """Check the whole matrix, and a window of it as a worker would read that."""
    source = pickle.loads(pickle.dumps(md.open_matrix(name, **options)._dataset.source))
    assert_allclose(source.read(slice(None)), expected, rtol=1e-12)
    rows, columns = slice(len(expected) // 7, len(expected) - 3), slice(1, 3)
    assert_allclose(source.read(rows, columns), expected[rows, columns], rtol=1e-12)


def edit_header(name, lines):
    with open(name, "a") as header:
        header.write(lines + "\n")


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("i2", {}),
        ("f4", {"endianness": "big"}),
        ("u2", TILES | {"bigtiff": "yes"}),
        ("u1", {"compress": "lzw", "predictor": 2}),
        ("f4", {"compress": "deflate", "predictor": 3, "blockysize": 5}),
        ("f8", TILES | {"compress": "zstd", "endianness": "big"}),
        ("i4", {"compress": "lerc"}),
        ("i1", {"compress": "packbits"}),
        ("i8", {"compress": "lzma"}),
        ("u2", {"nbits": 12}),
        ("i2", TILES | {"sparse_ok": True}),
    ],
)
def test_a_geotiff_reads_as_rasterio_masks_and_scales_it(dtype, options, interleave):
    cube = CUBE.astype(dtype)
    cube[:, :16, :16] = 7
    name = write("a #1?.tif", cube, GAINS, nodata=7, interleave=interleave, **options)
    assert np.isnan(by_rasterio(name)).any()
    assert_reads(name, by_rasterio(name))


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f4", "f8"])
def test_envi_reads_as_rasterio_masks_and_scales_it(dtype, interleave):
    write("a.img", CUBE.astype(dtype), GAINS, nodata=7, interleave=interleave)
    expected = by_rasterio("a.img")
    Path("a.img.aux.xml").unlink()
    assert_reads("a.hdr", expected)


@pytest.mark.parametrize("kind", ["internal", "sidecar", "alpha", "per band", "cog"])
def test_masks_are_missing_values(kind):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind != "sidecar"):
        write("a.tif", mask=None if kind in ("alpha", "per band") else CUBE[0] > 30)
    if kind == "alpha":
        rgba = np.concatenate([CUBE[:3], 255 * (CUBE[:1] > 30)]).astype("u1")
        write("a.tif", rgba, photometric="rgb", alpha="yes")
    if kind == "per band":
        band = '<PAMRasterBand band="{0}"><NoDataValue>{0}</NoDataValue></PAMRasterBand>'
        bands = band.format(1) + band.format(3)
        Path("a.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    if kind == "cog":
        Path("a.tif").rename("b.tif")
        rasterio.shutil.copy("b.tif", "a.tif", driver="COG", overview_count=2)
    assert np.isnan(by_rasterio("a.tif")).any()
    assert_reads("a.tif", by_rasterio("a.tif"))


def test_overviews_are_no_further_arrays():
    with rasterio.open(write("a.tif"), "r+") as scene:
        scene.build_overviews([2, 16])
    assert_reads("a.tif", PIXELS)


def test_each_page_of_a_geotiff_has_its_own_nodata():
    for band in range(3):
        write("a.tif", CUBE[band : band + 1], nodata=band + 1, append_subdataset=bool(band))
    assert_reads("a.tif", np.where(PIXELS[:, :3] == [1, 2, 3], np.nan, PIXELS[:, :3]))
    tifffile.imwrite("b.tif", CUBE, extratags=[(42113, "s", 0, "7", True)])
    assert_reads("b.tif", np.where(PIXELS == 7, np.nan, PIXELS))


def test_a_geotiff_names_its_bands():
    write("a.tif", declared={"descriptions": tuple("abcde")})
    write("b.tif", CUBE[::-1], {"descriptions": tuple("edcba")})
    assert_reads(["a.tif", "b.tif"], np.vstack([PIXELS, PIXELS]))


@pytest.mark.parametrize(
    "name", ["nodata.tif", "scaled.tif", "cog.tif", "zstd.tif", "gain.img", "twin/scene.bil"]
)
def test_real_data_of_other_writers(name, real_data):
    path = real_data / "written" / name
    assert_reads(path, by_rasterio(path))


@pytest.mark.parametrize("ending", [".dat", ".raw", "", ".IMG", ".cube"])
def test_envi_is_named_by_its_own_data_file(ending):
    metadata = {"reflectance scale factor": 100, "data ignore value": 7}
    envi.save_image("a.hdr", CUBE.transpose(1, 2, 0), byteorder=1, metadata=metadata, ext=".bin")
    Path(f"a{ending}").write_bytes(Path("a.bin").read_bytes())
    Path("a.bin").write_bytes(bytes(CUBE.nbytes))
    assert_reads(f"a{ending}", np.where(PIXELS == 7, np.nan, PIXELS / 100))


def test_a_header_means_the_file_that_it_describes():
    write("a.bil", interleave="bil")
    Path("a.raw").write_bytes(bytes(CUBE.nbytes))
    assert_reads("a.hdr", PIXELS)


def test_envi_may_be_compressed_or_have_a_very_long_line():
    write("a.img")
    edit_header("a.hdr", "file compression = 1")
    Path("a.img").write_bytes(gzip.compress(CUBE.tobytes()))
    assert_reads("a.hdr", PIXELS)
    write("b.img", CUBE.byteswap())
    text = Path("b.hdr").read_text().replace("byte order = 0\n", "")
    Path("b.hdr").write_text(f"{text}notes = {{{'a, ' * 4000}}}\nByte Order = 1\n")
    assert_reads("b.hdr", PIXELS)


def test_a_folder_of_scenes_counts_each_once():
    Path("scenes").mkdir()
    write("scenes/a.img", nodata=0)
    write("scenes/b.dat", suffix="add")
    assert_reads("scenes", np.vstack([PIXELS, PIXELS]))


def test_bad_bands_are_left_out():
    write("a.img")
    edit_header("a.hdr", "bbl = {1, 0,\n 1.0, 1, 0}\nwavelength = {4, 5, 6, 7, 8}")
    convert("a.hdr", "a.zarr")
    for name in ("a.hdr", "a.zarr"):
        assert_allclose(md.PCA(2).fit(name).mean_, PIXELS[:, [0, 2, 3]].mean(axis=0))


def test_a_spectral_library_is_a_table():
    header = {"spectra names": list("abcdefghi"), "wavelength": [4, 5, 6, 7, 8]}
    envi.SpectralLibrary(PIXELS[:9], header).save("a")
    for name in ("a.sli", "a.hdr"):
        assert_reads(name, PIXELS[:9])
    assert list(md.open_matrix("a.sli")._samples.names) == list("abcdefghi")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data gain values = {1, 2}", "must be 5 number"),
        ("interleave = other", "no valid 'interleave'"),
        ("data type = 7", "no valid 'data type'"),
        ("lines = 38", "cut short"),
    ],
)
def test_a_bad_header_is_refused(line, message):
    write("a.img")
    edit_header("a.hdr", line)
    with pytest.raises(md.InputError, match=message):
        md.open_matrix("a.hdr")


def test_damaged_pixels_are_refused():
    data = bytearray(Path(write("a.tif", compress="deflate")).read_bytes())
    with tifffile.TiffFile("a.tif") as file:
        start = file.pages[0].dataoffsets[0]
    data[start : start + 40] = bytes(40)
    Path("a.tif").write_bytes(data)
    with pytest.raises(md.InputError, match=r"Cannot read .*a\.tif.*Copy or write it again"):
        md.PCA(1).fit("a.tif")


@pytest.mark.parametrize("kind", [{}, {"imagej": True}, {"ome": True}, {"bigtiff": True}])
@pytest.mark.parametrize(
    "options",
    [
        {"byteorder": ">"},
        {"compression": "lzw", "predictor": True},
        {"compression": "zstd", "tile": (16, 16)},
    ],
)
def test_a_tiff_reads_as_tifffile_reads_it(kind, options):
    tifffile.imwrite("a.tif", CUBE.astype("f4"), metadata={"axes": "CYX"}, **kind, **options)
    assert_reads("a.tif", tifffile.imread("a.tif").reshape(5, -1).T)


def test_imagej_calibration_is_applied():
    stored = (CUBE.astype("i4") + 2**15).astype("u2")
    tifffile.imwrite("a.tif", stored, imagej=True, metadata={"cf": 0, "c0": -32768.0, "c1": 1.0})
    assert_reads("a.tif", PIXELS)


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_appended_pages_are_a_stack(compression):
    for page in CUBE:
        tifffile.imwrite("a.tif", page, append=True, compression=compression)
    assert_reads("a.tif", PIXELS)
    assert_reads("a.tif", CUBE[3], variable="3")


def write_ome(images):
    """Write each plane to a file of its own. `images` lists the planes of each image."""
    xml = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
    xml += 'UUID="urn:uuid:OWN">'
    for number, planes in enumerate(images):
        xml += f'<Image ID="Image:{number}"><Pixels DimensionOrder="XYCZT" Type="int16" SizeX="41" '
        xml += f'SizeY="37" SizeC="{len(planes)}" SizeZ="1" SizeT="1">'
        xml += "".join(f'<Channel Name="dye {n}" SamplesPerPixel="1"/>' for n in planes)
        for c, n in enumerate(planes):
            xml += f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1">'
            xml += f'<UUID FileName="{n}.ome.tif">urn:uuid:{n}</UUID></TiffData>'
        xml += "</Pixels></Image>"
    for n in itertools.chain(*images):
        text = xml.replace("OWN", str(n)) + "</OME>"
        tifffile.imwrite(f"{n}.ome.tif", CUBE[n], description=text, metadata=None)


def test_an_ome_image_is_read_from_all_its_files():
    write_ome([range(5)])
    assert_reads("2.ome.tif", PIXELS)
    assert md.open_matrix("2.ome.tif")._recipe.raw.headings == [f"dye {n}" for n in range(5)]
    Path("4.ome.tif").unlink()
    with pytest.raises(md.InputError, match="planes are missing"):
        md.open_matrix("2.ome.tif")


def test_an_ome_position_is_its_own_pixels():
    write_ome([[0], [1]])
    assert_reads("1.ome.tif", CUBE[1])
    assert_reads("1.ome.tif", CUBE[0], variable="0")


@pytest.mark.parametrize("name", ["a.tif", "a.img"])
def test_an_earlier_model_keeps_its_answers(name):
    model = md.PCA(2).fit(write(f"plain_{name}"))
    scores = model.transform(f"plain_{name}")
    model._recipe = model._recipe.noting(reading=1)
    write(name, declared=GAINS, nodata=7 if name == "a.tif" else None)
    assert_allclose(model.transform(name), scores, atol=1e-9)


@pytest.mark.parametrize("ending", [".tif", ".img"])
@pytest.mark.parametrize(
    "grid", [GRID, DEGREES, GRID | {"transform": Affine(24, 18, 5e5, 18, -24, 4e6)}]
)
def test_an_export_overlays_its_source(ending, grid):
    write("a.tif", nodata=7, **grid)
    convert("a.tif", "a.zarr")
    matrix = md.open_matrix("a.zarr", dropna="rows")
    model = md.PCA(2).fit(matrix)
    model.export(f"out{ending}", matrix)
    expected = np.where(
        (PIXELS == 7).any(axis=1)[:, None], np.nan, (PIXELS - model.mean_) @ model.components_.T
    )
    assert_allclose(by_rasterio(f"out{ending}"), expected, atol=1e-9)
    with rasterio.open(f"out{ending}") as scene:
        assert np.isnan(scene.nodata)
        assert scene.crs == grid["crs"]
        assert_allclose(scene.transform[:6], grid["transform"][:6])
    assert_reads(f"out{ending}", by_rasterio(f"out{ending}"))


@pytest.mark.parametrize("ending", [".tif", ".img"])
def test_labels_keep_control_points_and_mark_nodata(ending):
    corners = [(0, 0), (0, 41), (37, 0), (37, 41)]
    points = [GroundControlPoint(r, c, 5e5 + c, 4e6 - r) for r, c in corners]
    matrix = md.open_matrix(write("a.tif", transform=None, gcps=points), mask=CUBE[0] > 30)
    md.KMeans(2, random_state=0).fit(matrix).export(f"out{ending}", matrix)
    with rasterio.open(f"out{ending}") as scene:
        assert [(p.row, p.x) for p in scene.gcps[0]] == [(p.row, p.x) for p in points]
        assert scene.gcps[1] == GRID["crs"]
        assert_array_equal(scene.read_masks(1) > 0, CUBE[0] > 30)


def test_a_volume_is_exported_as_pages():
    volume = CUBE.reshape(5, 37, 41, 1) * np.arange(1, 4) % 11
    model = md.PCA(2).fit(volume)
    model.export("out.tif", volume)
    scores = np.asarray(model.transform(volume)).reshape(-1, 2)
    assert_allclose(tifffile.imread("out.tif").reshape(-1, 2), scores, atol=1e-9)
    assert_allclose(md.PCA(1).fit("out.tif").mean_, scores.mean(axis=0), atol=1e-9)


def test_each_source_and_the_components_keep_their_grid():
    sources = [write("a.tif"), write("b.tif", **DEGREES)]
    md.PCA(2).fit(sources).export("out.hdr", sources)
    assert "unfinished" not in Path("out_a.hdr").read_text()
    matrix = md.open_matrix("b.tif", features=("y", "x"))
    model = md.PCA(2).fit(matrix)
    export_rows({"components": model.components_.T}, matrix, "maps.tif")
    assert_allclose(by_rasterio("maps.tif"), model.components_.T)
    for name, grid in (("out_a.img", GRID), ("out_b.img", DEGREES), ("maps.tif", DEGREES)):
        with rasterio.open(name) as scene:
            assert scene.transform == grid["transform"]


def test_an_export_spares_its_input_and_leaves_nothing_if_it_fails():
    model = md.PCA(2).fit(write("a.bil"))
    with pytest.raises(md.InputError, match="alter the input"):
        model.export("a.img", "a.bil", overwrite=True)
    write("b.tif", transform=Affine(30, 9, 0, 0, -30, 0))
    with pytest.raises(md.InputError, match="skewed"):
        model.export("out.img", "b.tif")
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32633", "EPSG:3035", "EPSG:27700", "EPSG:3857"])
def test_a_mask_must_be_on_the_grid(crs):
    grid, mask = DEGREES | {"crs": crs}, (CUBE[:1] > 30).astype("u1")
    write("a.tif", **grid)
    assert md.open_matrix("a.tif", mask=write("m.img", mask, **grid)).shape[0] == mask.sum()
    shifted = {"transform": Affine(1e-4, 0, 10.0001, 0, -1e-4, 50)}
    for other in (shifted, {"crs": "EPSG:32632"}):
        with pytest.raises(md.InputError, match="does not overlay"):
            md.open_matrix("a.tif", mask=write("m.tif", mask, **grid | other))


def test_pixels_as_features_must_be_on_the_grid():
    md.PCA(2).fit(md.open_matrix(write("a.tif"), features=("y", "x"))).save("model.zarr")
    model = md.load("model.zarr")
    assert model.transform(write("same.img")).shape == (5, 2)
    for other in ({"crs": "EPSG:32632"}, {"transform": Affine(30, 0, 0, 0, -30, 0)}):
        with pytest.raises(md.InputError, match="do not overlay"):
            model.transform(write("b.tif", **other))
