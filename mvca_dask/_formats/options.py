"""What a caller can tell the readers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields

from mvca_dask._core.errors import InputError

_COLUMN_OPTIONS = ("row_names", "drop_columns")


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
    #: Whether the table will only be streamed, so that its rows need not be counted first.
    streamed: bool = False

    def flags(self, headings: Collection[str] = ()) -> list[str]:
        """Return the options that are set, as the command line spells them."""

        def spelt(column: str | int | None) -> str | None:
            # A flag's 2 is the column headed "2" if there is one, but 02 is still a position.
            clashes = isinstance(column, int) and str(column) in headings
            return None if column is None else str(column).zfill(len(str(column)) + clashes)

        words = [] if self.header is None else ["--header" if self.header else "--no-header"]
        names = self.row_names
        names = names if not isinstance(names, bool) else 0 if names else "none"
        dropped = self.drop_columns
        dropped = [dropped] if isinstance(dropped, str | int) else dropped or []
        given = {
            "delimiter": "tab" if self.delimiter == "\t" else self.delimiter,
            "decimal": self.decimal,
            "skip-rows": self.skip_rows,
            "encoding": self.encoding,
            "row-names": spelt(names),
            "drop-columns": ",".join(filter(None, map(spelt, dropped))) or None,
        }
        return words + [f"--{name}={value}" for name, value in given.items() if value is not None]

    def refuse_table_options(self, source: str, *, has_columns: bool = False) -> None:
        """Refuse options that would have no effect on the source."""
        for option in fields(self):
            applies = option.name in ("dropped_before", "kept_before", "streamed") or (
                has_columns and option.name in _COLUMN_OPTIONS
            )
            if not applies and getattr(self, option.name) is not None:
                kind = "tables" if option.name in _COLUMN_OPTIONS else "CSV and TSV files"
                raise InputError(f"{option.name} is for {kind}, and does not apply to {source}.")
