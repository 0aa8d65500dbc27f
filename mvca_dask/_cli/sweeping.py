"""The command that compares values of k."""

from typing import Any

import click

import mvca_dask as md
from mvca_dask._cli import flags, values
from mvca_dask._cli.fitting import INPUTS
from mvca_dask._cli.methods import CHECKPOINT, METHODS, MethodCommand
from mvca_dask._cli.program import Command, Flag

_CRITERIA = {
    "retained": "the axes that stand above noise",
    "within_variance": "the elbow of the within-cluster variance",
    "xie_beni": "the Xie-Beni index",
    "held_out_error": "the error on held-out entries",
}
_KS = Flag(
    "-k",
    "--ks",
    section="Model",
    type=values.integers,
    metavar="LIST",
    required=True,
    help="The values of k to compare, such as 2-10 or 4,8,16.",
)
_OUTPUT = flags.output_flag(
    "-o", "--output", metavar="OUT.zarr", help="Save the recommended model and its rows' results."
)


@click.group()
def sweep() -> None:
    """Compare values of k, and recommend one if the data supports it.

    \b
    mvca-dask sweep kmeans scan.zarr -k 2-10 -o best.zarr
    """


def _show(found: Any) -> None:
    from mvca_dask._cli.summary import say, show_table

    table = found.table
    columns = {str(name).replace("_", " "): table[name] for name in table}
    show_table({"k": table.index, **columns})
    if found.best_k is None:
        say("No k is recommended, and nothing is written.")
    else:
        say(f"Recommended: k = {found.best_k}, by {_CRITERIA[found.criterion]}")


def _sweep_command(method: MethodCommand) -> click.Command:
    def run(**options: Any) -> None:
        from mvca_dask._cli.job import Job

        with Job(method, options) as job:
            estimator = job.estimator()
            matrix = job.open()
            found = md.sweep(estimator, matrix, options["ks"], **job.fit_parameters(matrix))
            _show(found)
            if found.best_estimator is not None:
                job.save(found.best_estimator, matrix)

    return Command(
        method.command,
        callback=run,
        help=f"Compare values of k for {method.estimator}.",
        params=[
            INPUTS,
            _KS,
            *(flag for flag in method.parameters if flag is not CHECKPOINT),
            *method.fit_parameters,
            *(_OUTPUT, *flags.SAVING, *flags.OPENING, *flags.STEPS, flags.AFTER, *flags.RUNNING),
        ],
    )


for _method in METHODS:
    if _method.sweeps:
        sweep.add_command(_sweep_command(_method))
