"""The flags that several commands share: how the input is read, and where the work runs.

The functions at the top parse a flag's text. click reports their `ValueError` as a usage error.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from click import Argument, Choice, Context, Parameter

from mvca_dask._cli.program import Flag, refuse_empty
from mvca_dask._core.limits import LIMITS

#: The longest list that `integers` accepts, so that a mistyped range cannot fill the memory.
MOST_CANDIDATES = LIMITS["values of k"]


def count_or_share(text: str) -> int | float:
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a count such as 3 nor a share such as 0.9") from None


def integers(text: str) -> list[int]:
    """Read a list such as ``2,3,8`` or ``2-10``, whose ranges include both ends."""
    numbers: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise ValueError(f"{text!r} is not a list such as 2,3,8 or a range such as 2-10")
        if span[MOST_CANDIDATES - len(numbers) :]:
            raise ValueError(f"{text!r} lists more than {MOST_CANDIDATES} numbers")
        numbers += span
    return numbers


def places(text: str) -> list[str]:
    """Read axes or columns by position or by name, such as ``-1`` or ``lat,lon``."""
    return [name.strip() for name in text.split(",")]


def column_or_none(text: str) -> str | bool:
    return False if text.lower() == "none" else text


def json_object(text: str) -> dict[str, Any]:
    # The message leaves the text out, since it may hold a secret.
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError('it must be a JSON object, such as {"anon": true}')
    return value


def number_or_word(text: str) -> float | str:
    """Leave a word, such as auto, for the estimator to check."""
    return text if text.isalpha() else float(text)


def _one_or_several(context: Context, flag: Parameter, values: tuple[str, ...]) -> Any:
    """Pass one value on as it is, several as a tuple, and none as None."""
    refuse_empty(context, flag, values)
    return values if len(values) > 1 else next(iter(values), None)


_input = partial(Flag, section="Input")
_table = partial(Flag, section="Tables")
_running = partial(Flag, section="Running")
output_flag = partial(Flag, section="Output")

INPUTS = Argument(["input"], nargs=-1, required=True, callback=_one_or_several)
MODEL = Argument(["model"])
STORAGE_OPTIONS = _input(
    "--storage-options",
    type=json_object,
    metavar="JSON",
    envvar="MVCA_STORAGE_OPTIONS",
    show_envvar=True,
    help="What fsspec needs to open URLs. Other users can see a command, so give keys by the "
    "environment.",
)
#: The parameters of `open_matrix` that say how to read a file. `convert` takes them too.
READING = (
    _table("--delimiter", metavar="CHAR", help="What separates cells: a character, tab or space."),
    _table("--decimal", type=Choice([".", ","]), help="The decimal mark."),
    _table("--header/--no-header", help="Whether the first row names the columns."),
    _table("--skip-rows", type=int, metavar="N", help="Lines before the header or the first row."),
    _table("--encoding", metavar="NAME", help="The text encoding, if it is not UTF-8."),
    _table("--row-names", type=column_or_none, metavar="COLUMN|none", help="What names the rows."),
    _table("--drop-columns", type=places, metavar="A,B", help="Columns to leave out."),
    _input(
        "--variable",
        metavar="NAME",
        multiple=True,
        callback=_one_or_several,
        help="The array to read, where the input has several. Repeat it to set them side by side.",
    ),
    _input(
        "--strict/--no-strict",
        help="Refuse a zarr store's absent chunks, or read them as the fill value. By default "
        "they are refused where no stored row is all fill.",
    ),
    STORAGE_OPTIONS,
)
FEATURES = _input(
    "--features",
    type=places,
    metavar="AXES",
    help="The axes that become columns, such as lat,lon. By default the last; 0 transposes.",
)
#: The parameters of `open_matrix` that choose the rows and columns.
CHOOSING = (
    FEATURES,
    _input("--mask", metavar="FILE", help="Keep the rows, or columns, where this is not zero."),
    _input(
        "--dropna",
        type=Choice(["rows", "columns", "empty"]),
        help="Leave out those with a NaN, or the rows and columns that are all NaN.",
    ),
)
#: The parameters of `open_matrix` that scale the values. A saved model applies them again.
SCALING = (
    _input("--feature-scale", metavar="FILE", help="A factor for each column."),
    _input("--normalize", type=Choice(["l1", "l2"]), help="Scale rows to equal norm."),
    _input("--row-total", type=float, help="The norm after --normalize, if it is not 1."),
    _input("--log1p", is_flag=True, help="Take log(1 + x) of every value, last of all."),
)
JOIN = _input(
    "--join",
    type=Choice(["exact", "inner", "outer"]),
    help="For several files: require the same columns, keep the shared ones, or keep all.",
)
FEATURE_NAMES = _input("--feature-names", metavar="FILE", help="The columns' names, one a line.")
OPENING = (JOIN, FEATURE_NAMES, *READING, *CHOOSING, *SCALING)

_step = partial(Flag, section="Steps, in this order")
FILTERS = (
    _step("--min-nonzero", type=int, metavar="N", help="Leave out rows with under N non-zeros."),
    _step(
        "--max-share",
        type=(str, str, float),
        metavar="ANNOTATION|feature PREFIX SHARE",
        help="Leave out rows with more of their total in such columns, as in: symbol MT- 0.1.",
    ),
)
#: Preparation that needs statistics of the data, and so a pass over it before the fit.
STEPS = (
    _step("--tfidf", is_flag=True, help="Weigh counts by their columns' rarity."),
    _step("--highly-variable", type=int, metavar="N", help="Keep the N most variable columns."),
    _step("--flavor", type=Choice(["seurat", "pearson_residuals"]), help="For logs, or counts."),
    _step("--batch", metavar="NAME", help="Choose those within each group of this annotation."),
    _step("--pearson-residuals", is_flag=True, help="Replace counts by their residuals."),
    _step("--standardize", is_flag=True, help="Give each column mean 0 and variance 1."),
    _step("--max-value", type=float, help="Standardize, then clip to ± this value."),
    _step("--keep-zeros", is_flag=True, help="Standardize without centring, as NMF needs."),
)
PREPARING = (*OPENING, *FILTERS, *STEPS)
AFTER = _step(
    "--after", metavar="MODEL", help="Fit to this model's scores, and save both as a pipeline."
)
ABSENT = _input(
    "--missing",
    "absent",
    type=Choice(["raise", "zero", "always-zero"]),
    help="Match columns by name, and say what to do about those that INPUT lacks. zero fills "
    "up to half of them.",
)

MEMORY = _running("--memory", metavar="SIZE", help="Memory for each process, such as 2GB.")
DISK = _running("--disk", metavar="SIZE", help="Scratch for each process to cache rows in, or 0.")
PROGRESS = _running("--progress/--no-progress", help="Whether to show progress.")
RUNNING = (
    MEMORY,
    DISK,
    _running("--scheduler", metavar="ADDRESS", help="Use a running Dask scheduler, not threads."),
    _running("--cluster", metavar="FILE", help="Start the cluster that this YAML file describes."),
    PROGRESS,
)

OVERWRITE = output_flag("--overwrite", is_flag=True, default=False, help="Replace earlier results.")
EXPORT = output_flag(
    "--export",
    "exports",
    metavar="FILE",
    multiple=True,
    help="Also write the rows' results as .parquet, .csv, .h5ad, .nc, .nii, .tif or .img. "
    "Repeatable.",
)
EXPORT_COMPONENTS = output_flag(
    "--export-components", metavar="FILE", help="Write the components or centres in such a format."
)
DISTANCES = output_flag("--distances", is_flag=True, help="Add each row's distance to its centre.")
SHARES = output_flag("--shares", is_flag=True, help="Add each component's share of each row.")
SAVING = (EXPORT, EXPORT_COMPONENTS, OVERWRITE)


def given(flags: Iterable[Parameter], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of the flags that were used, so that defaults live in the library alone."""
    names = (flag.name or "" for flag in flags)
    return {name: options[name] for name in names if options.get(name) is not None}


@contextmanager
def configured(options: Mapping[str, Any]) -> Iterator[None]:
    """Apply the flags that are Dask's configuration."""
    import dask

    from mvca_dask._core.settings import disk_budget, memory_budget

    chosen = given((MEMORY, DISK, PROGRESS), options)
    with dask.config.set({f"mvca.{name}": value for name, value in chosen.items()}):
        memory_budget()  # These refuse a malformed size before any work.
        disk_budget()
        yield
