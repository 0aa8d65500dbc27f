"""The errors that a user can mend, and the package's warning.

The command that an error offers, since Python has no function that converts.
"""

import shlex
from collections.abc import Collection, Mapping
from typing import Any


class InputError(ValueError):
    """The data, a path or a parameter is wrong. The message names the cause."""


class BudgetError(InputError):
    """The job cannot fit in ``mvca.memory``. The message gives the figures."""


class ClusterError(RuntimeError):
    """The cluster did not start, or its workers cannot do the job."""


class FitWarning(UserWarning):
    """The fit ended, but its result may not be the one that was wanted."""


def convert_command(path: str, options: Mapping[str, Any], headings: Collection[str]) -> str:
    """Spell `open_matrix`'s options as the flags of the same names."""

    def column(value: Any) -> str:
        # A flag's 2 is the column headed "2" if there is one, but 02 is still a position.
        value = {True: 0, False: "none"}[value] if isinstance(value, bool) else value
        return f"0{value}" if isinstance(value, int) and str(value) in headings else str(value)

    words = ["mvca-dask", "convert", path, "-o", "converted.zarr"]
    for name, value in options.items():
        values = [value] if isinstance(value, str | int) else [] if value is None else list(value)
        text = ",".join(map(column if name in ("row_names", "drop_columns") else str, values))
        if name == "header":
            words += ["--header" if value else "--no-header"] * len(values)
        elif values:
            words += [f"--{name.replace('_', '-')}", "tab" if text == "\t" else text]
    return shlex.join(words)
