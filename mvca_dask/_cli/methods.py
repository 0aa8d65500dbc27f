"""Each method's command, with a flag for every parameter of its estimator and of `fit`."""

from dataclasses import dataclass
from functools import partial

import click

from mvca_dask._cli.flags import count_or_share, integers, number_or_auto, number_or_same
from mvca_dask._cli.program import Flag

_model = partial(Flag, section="Model")
_fit = partial(Flag, section="Weights and priors")


def _iterating(tol: str) -> tuple[Flag, ...]:
    return (
        _model("--tol", type=float, help=tol),
        _model("--max-iter", type=int, help="Limit the iterations."),
        CHECKPOINT,
        SEED,
    )


SEED = _model("--seed", "--random-state", "random_state", type=int, help="Makes a fit repeatable.")
CHECKPOINT = _model(
    "--checkpoint", metavar="DIR", help="Save progress here; the same command resumes."
)
SAMPLE_WEIGHT = _fit("--sample-weight", metavar="FILE", help="How often each row counts.")
ENTRY_WEIGHT = _fit("--entry-weight", metavar="FILE", help="A weight for each value of INPUT.")
RESCALE = Flag(
    "--rescale",
    section="Output",
    type=(int, str),
    metavar="COMPONENT FILE",
    help="Scale an NMF component, counted from 0, to a curve: a value a column, NaN if unsampled.",
)
BLOOD = Flag(
    "--blood",
    section="Output",
    metavar="FILE.tsv",
    help="Scale the component that matches a BIDS file's sampled blood to it, or refuse.",
)

_COMPONENTS = _model("-k", "--n-components", type=int, required=True, help="How many components.")
_AXES = _model(
    "-k",
    "--n-components",
    type=count_or_share,
    metavar="K",
    required=True,
    help="How many axes to keep, or below 1, the share of the total that they must hold.",
)
_CLUSTERS = _model("-k", "--n-clusters", type=int, required=True, help="How many clusters.")
_EIGENSOLVER = (
    _model(
        "--solver",
        type=click.Choice(["auto", "tall", "wide", "krylov"]),
        help="tall suits few columns, wide few rows, and krylov many of both.",
    ),
    *_iterating("The residual at which the krylov solver stops."),
)
_RESTARTED = (
    _model("--n-init", type=int, help="How many starts to try."),
    _model("--max-passes", type=int, help="Limit the reads of INPUT. 3 is usually near the best."),
    *_iterating("Stop when the objective changes by less than this share."),
)
_CENTRES = (
    _model("--init", metavar="k-means++|random|FILE", help="The starting centres."),
    _model("--sample-size", type=int, help="How many rows the starts are found on."),
)
_LOSS = _model("--beta-loss", metavar="LOSS", help="frobenius, or kullback-leibler for counts.")
_MISSING = _model("--missing", type=click.Choice(["raise", "ignore"]), help="What to do with NaN.")
_NEGATIVE = _model("--negative", type=click.Choice(["raise", "allow"]), help="For values below 0.")
_SUM_TO_ONE = _model("--sum-to-one/--no-sum-to-one", help="Whether each row's scores add up to 1.")
_FEATURE_WEIGHT = _fit(
    "--feature-weight",
    metavar="FILE|duration|decay",
    help="A weight for each column, or a BIDS scan's frame durations, with or without decay.",
)


@dataclass(frozen=True)
class MethodCommand:
    """What the command line needs to know of one estimator."""

    command: str
    #: The name of the class in `mvca_dask`.
    estimator: str
    help: str
    #: The flag for k, which `sweep` replaces with its own.
    size: Flag
    parameters: tuple[Flag, ...]
    fit_parameters: tuple[Flag, ...] = (SAMPLE_WEIGHT,)
    #: What a saved result holds for each row.
    rows: tuple[str, ...] = ("scores",)
    #: Whether `mvca-dask sweep` has a subcommand for it.
    sweeps: bool = True

    @property
    def factorises(self) -> bool:
        return _FEATURE_WEIGHT in self.fit_parameters


METHODS = (
    MethodCommand(
        "mvca", "MVCA", "Find the axes that hold most of the mean vector.", _AXES, _EIGENSOLVER
    ),
    MethodCommand(
        "pca",
        "PCA",
        "Find the axes that hold most of the variance.",
        _AXES,
        (
            _model("--center/--no-center", help="Whether to subtract the mean."),
            _model("--scale/--no-scale", help="Whether to give every column unit variance."),
            _model("--whiten/--no-whiten", help="Whether to give the scores unit variance."),
            _MISSING,
            _model("--rotation", type=click.Choice(["varimax", "promax"]), help="Rotate the axes."),
            *_EIGENSOLVER,
        ),
    ),
    MethodCommand(
        "keca",
        "KernelECA",
        "Find the axes of a kernel that hold most of the entropy.",
        _COMPONENTS,
        (
            _model("--kernel", metavar="NAME", help="Such as rbf, linear or precomputed."),
            _model("--gamma", type=float, help="The kernel's inverse width, or estimated."),
            _model("--n-landmarks", type=int, help="How many rows approximate the kernel."),
            SEED,
        ),
        sweeps=False,
    ),
    MethodCommand(
        "nmf",
        "NMF",
        "Factor the rows into non-negative parts.",
        _COMPONENTS,
        (
            _model(
                "--solver", type=click.Choice(["auto", "mu"]), help="mu: multiplicative updates."
            ),
            _LOSS,
            _model(
                "--init",
                metavar="NAME",
                help="The start: nndsvd, nndsvda, random or rows. --W and --H imply custom.",
            ),
            _model("--alpha-W", "alpha_W", type=float, help="The penalty on the scores."),
            _model(
                "--alpha-H",
                "alpha_H",
                type=number_or_same,
                metavar="FLOAT|same",
                help="The penalty on the components.",
            ),
            _model("--l1-ratio", type=float, help="The share of the penalties that is L1."),
            _model(
                "--fixed-components",
                type=integers,
                metavar="I,J",
                help="The rows of --H, counted from 0, that stay as they are.",
            ),
            _MISSING,
            _NEGATIVE,
            _SUM_TO_ONE,
            *_RESTARTED,
        ),
        (
            SAMPLE_WEIGHT,
            _FEATURE_WEIGHT,
            ENTRY_WEIGHT,
            _fit("--W", "W", metavar="FILE", help="Starting scores, one row for each of INPUT's."),
            _fit("--H", "H", metavar="FILE", help="Starting components, one a row."),
        ),
    ),
    MethodCommand(
        "cnmf",
        "ConsensusNMF",
        "Find the non-negative parts that recur over many starts.",
        _COMPONENTS,
        (_LOSS, _MISSING, _NEGATIVE, *_RESTARTED),
        (SAMPLE_WEIGHT, _FEATURE_WEIGHT),
    ),
    MethodCommand(
        "unmix",
        "Unmixing",
        "Find the pure sources of which the rows are mixtures.",
        _COMPONENTS,
        (
            _model(
                "--method",
                type=click.Choice(["auto", "anchors", "purified", "min-volume"]),
                help="anchors suits fixed sources, purified those that vary from row to row, and "
                "min-volume those of which no row is pure.",
            ),
            _NEGATIVE,
            _SUM_TO_ONE,
            CHECKPOINT,
            SEED,
        ),
        (SAMPLE_WEIGHT, _FEATURE_WEIGHT),
    ),
    MethodCommand(
        "kmeans",
        "KMeans",
        "Put each row in one of k clusters.",
        _CLUSTERS,
        (
            _model("--metric", type=click.Choice(["euclidean", "cosine"]), help="The distance."),
            *_CENTRES,
            *_RESTARTED,
        ),
        rows=("labels",),
    ),
    MethodCommand(
        "fcm",
        "FuzzyCMeans",
        "Give each row a membership in each of k clusters.",
        _CLUSTERS,
        (
            _model(
                "--m",
                type=number_or_auto,
                metavar="FLOAT|auto",
                help="The fuzziness, above 1. auto takes 2, or less if the centres would merge.",
            ),
            *_CENTRES,
            _model("--membership-tol", type=float, help="Stop when no membership moves further."),
            *_RESTARTED,
        ),
        rows=("labels", "memberships"),
    ),
)
