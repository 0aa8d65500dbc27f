"""Excel workbooks. openpyxl gives the cells, and the rules for text tables do the rest."""

import csv
import tempfile
import warnings
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import openpyxl

from mvca_dask._core.errors import InputError
from mvca_dask._formats import text
from mvca_dask._formats.options import ReadOptions
from mvca_dask._sources.arrays import as_variable
from mvca_dask._sources.loaded import check_loadable
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Catalog, Variable, attempt


def read(location: Location, options: ReadOptions) -> Catalog:
    if unused := {"delimiter", "decimal", "encoding"} & options.given().keys():
        raise InputError(f"{min(unused)} is for CSV and TSV files, and not for {location}.")
    with zipfile.ZipFile(location.url) as archive:
        # A number takes some thirty bytes of XML.
        check_loadable(sum(item.file_size for item in archive.infolist()) // 3, str(location), "")
    options = replace(options, delimiter="\t", decimal=".", streamed=False)
    with warnings.catch_warnings(action="ignore"):  # Of styles and extensions.
        book = openpyxl.load_workbook(location.url, read_only=True, data_only=True)
    try:
        sheets = [sheet for sheet in book.worksheets if _has_cells(sheet)]
        if len(sheets) == 1:
            return {sheets[0].title: _table(sheets[0], str(location), options)}
        names = {sheet: f"{location} ({sheet.title})" for sheet in sheets}
        return {s.title: attempt(partial(_table, s, n, options), n) for s, n in names.items()}
    finally:
        book.close()


def _has_cells(sheet: Any) -> bool:
    sheet.reset_dimensions()  # Some programs record them wrongly.
    return any(cell is not None for row in sheet.values for cell in row)


def _table(sheet: Any, name: str, options: ReadOptions) -> Variable:
    used = {i for row in sheet.values for i, cell in enumerate(row) if cell is not None}
    left, right = min(used), max(used) + 1
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sheet.tsv")
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = ([*row, *[None] * (right - len(row))][left:right] for row in sheet.values)
            filled = (row if any(cell is not None for cell in row) else [] for row in rows)
            csv.writer(file, delimiter="\t").writerows(filled)
        try:
            (variable,) = text.read(Location.of(path), options).values()
            return as_variable(variable.load()).labelled(**variable.labels)
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from None
