"""What the commands print. Nothing here is read as markup, so names from the data stay text."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mvca_dask._cli.program import printable


def say(text: object) -> None:
    click.echo(printable(text))


def show_facts(facts: Mapping[str, Any]) -> None:
    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(_cell(name), _cell(value))
    Console().print(table)


def show_table(columns: Mapping[str, Iterable[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim")
    rows = list(zip(*columns.values(), strict=True))
    for title, first in zip(columns, rows[0], strict=True):
        justify: Any = "right" if re.fullmatch(r"[-+\d.,e%]+|nan", str(first)) else "left"
        table.add_column(_cell(title), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    Console().print(table)


def show_fit(model: Any, matrix: Any, seconds: float) -> None:
    n_rows, n_columns = matrix.shape
    say(f"{type(model).__name__} of {n_rows:,} rows × {n_columns:,} columns in {seconds:.1f} s")
    show_model(model)


def show_model(model: Any) -> None:
    from mvca_dask._estimators import display  # Here, so that `convert` loads no scikit-learn.

    show_facts({word: text for word, text in display.facts(model).items() if word != "columns"})
    columns, n_more = display.per_component(model, display.MOST_ROWS)
    if columns:
        show_table(columns)
    if n_more:
        say(f" and {n_more} more")


def show_nearest(distances: Any, rows: Any, names: Any) -> None:
    clusters = [cluster for cluster, own in enumerate(rows) for _ in own]
    named = {} if names is None else {"name": names[rows.ravel()]}
    show_table(
        {"cluster": clusters, "row": rows.flat, **named, "distance": distances.ravel().tolist()}
    )


def _cell(value: Any) -> Text:
    if isinstance(value, float):
        return Text(f"{value:.6g}")
    return Text(printable(value).replace("\n", r"\n"))
