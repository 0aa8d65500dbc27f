"""What a caller can tell the readers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mvca_dask._core.errors import InputError

_COLUMN_OPTIONS = ("row_names", "drop_columns")
_INTERNAL = ("dropped_before", "kept_before", "width_before", "streamed")


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. `open_matrix` documents each field, and None is "find out"."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    row_names: str | int | bool | None = None
    drop_columns: Sequence[str | int] | None = None
    #: The columns that a fit left out, which are left out again where the table has them.
    dropped_before: Sequence[str] = ()
    #: The columns that a fit used, which are data whatever they look like.
    kept_before: Sequence[str] = ()
    #: How many there were. A table of as many is the fit's kind, even if it has no headings.
    width_before: int | None = None
    #: Whether the table will only be streamed, so that its rows need not be counted first.
    streamed: bool = False

    def given(self) -> dict[str, Any]:
        """Return the caller's options that are set."""
        return {n: v for n, v in vars(self).items() if n not in _INTERNAL and v is not None}

    def refuse_table_options(self, source: str, *, has_columns: bool = False) -> None:
        """Refuse options that would have no effect on the source."""
        for name in self.given():
            if not (has_columns and name in _COLUMN_OPTIONS):
                kind = "tables" if name in _COLUMN_OPTIONS else "CSV and TSV files"
                raise InputError(f"{name} is for {kind}, and does not apply to {source}.")
