"""CSV and TSV, with names that a spreadsheet leaves as they are."""

import re

from mvca_dask._storage.exports.pieces import Export, tables

_MONTH = (
    "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    "(?:uary|ruary|ch|il|e|y|ust|t|t?ember|ober)?"
)
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r']")
# What would become a number, a date or a truth value: 007, 1e5, 3-4, SEPT2, TRUE.
_VALUE = re.compile(
    rf"[$(]?[.,]?\d[-\d.,/: ]*(?:e[-+]?\d+|[%)]|[ap]m?)?|true|false"
    rf"|{_MONTH}[-/ ]?\d+|\d+[-/ ]?{_MONTH}(?:[-/ ]?\d+)?",
    re.I,
)
# These are shown as they were written, even as numbers or dates.
_UNHARMED = re.compile(r"0|[1-9]\d{0,10}|\d{4}-\d\d-\d\d(?: \d\d:\d\d:\d\d)?")


def write(export: Export) -> None:
    path, results, axes = export.file, export.results, export.axes
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("w", encoding="utf-8", newline="") as file:
        for index, table in enumerate(tables(results, axes)):
            for name in table.select_dtypes(exclude=["number", "bool", "datetime", "timedelta"]):
                table[name] = table[name].map(as_text)
            header = index == 0 and [as_text(name) for name in table.columns]
            table.to_csv(file, sep=delimiter, header=header, index=False, lineterminator="\r\n")


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run or reinterpret."""
    changed = _VALUE.fullmatch(name.strip()) and not _UNHARMED.fullmatch(name)
    return f"'{name}" if changed or _FORMULA.match(name) else name
