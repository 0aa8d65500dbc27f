"""Each method's command, with a flag for every parameter of its estimator and of `fit`."""

from dataclasses import dataclass
from functools import partial

from click import Choice

from mvca_dask._cli.flags import count_or_share, integers, number_or_word, output_flag
from mvca_dask._cli.program import Flag

_model = partial(Flag, section="Model")
_fit = partial(Flag, section="Weights and priors")
SEED = _model("--seed", "--random-state", "random_state", type=int, help="Makes a fit repeatable.")
CHECKPOINT = _model(
    "--checkpoint", metavar="DIR", help="Save progress here; the same command resumes."
)
SAMPLE_WEIGHT = _fit("--sample-weight", metavar="FILE", help="How often each row counts.")
ENTRY_WEIGHT = _fit("--entry-weight", metavar="FILE", help="A weight for each value of INPUT.")
RESCALE = output_flag(
    "--rescale",
    type=(int, str),
    metavar="COMPONENT FILE",
    help="Scale an NMF component, counted from 0, to a curve: a value a column, NaN if unsampled.",
)
BLOOD = output_flag(
    "--blood", metavar="FILE.tsv", help="Scale the component that matches this BIDS blood to it."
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
_ITERATING = (_model("--max-iter", type=int, help="Limit the iterations."), CHECKPOINT, SEED)
_RESTARTED = (
    _model("--n-init", type=int, help="How many starts to try."),
    _model("--max-passes", type=int, help="Limit the reads of INPUT. 3 is usually near the best."),
    _model("--tol", type=float, help="Stop when the objective changes by less than this share."),
    *_ITERATING,
)
_CENTRES = (
    _model("--init", metavar="k-means++|random|FILE", help="The starting centres."),
    _model("--sample-size", type=int, help="How many rows the starts are found on."),
)
_LOSS = _model("--beta-loss", metavar="LOSS", help="frobenius, or kullback-leibler for counts.")
_MISSING = _model("--missing", type=Choice(["raise", "ignore"]), help="What to do with NaN.")
_NEGATIVE = _model("--negative", type=Choice(["raise", "allow"]), help="For values below 0.")
_SUM_TO_ONE = _model("--sum-to-one/--no-sum-to-one", help="Whether each row's scores add up to 1.")
_FEATURE_WEIGHT = _fit(
    "--feature-weight",
    metavar="FILE|duration|decay",
    help="A weight for each column, or a BIDS scan's frame durations, with or without decay.",
)
_WEIGHTS = (SAMPLE_WEIGHT, _FEATURE_WEIGHT)
_STARTS = (
    _fit("--W", "W", metavar="FILE", help="Starting scores, one row for each of INPUT's."),
    _fit("--H", "H", metavar="FILE", help="Starting components, one a row."),
)

_MVCA = (
    _model(
        "--solver",
        type=Choice(["auto", "tall", "wide", "krylov"]),
        help="tall suits few columns, wide few rows, and krylov many of both.",
    ),
    _model("--tol", type=float, help="The residual at which the krylov solver stops."),
    *_ITERATING,
)
_PCA = (
    _model("--center/--no-center", help="Whether to subtract the mean."),
    _model("--scale/--no-scale", help="Whether to give every column unit variance."),
    _model("--whiten/--no-whiten", help="Whether to give the scores unit variance."),
    _model("--rotation", type=Choice(["varimax", "promax"]), help="Rotate the axes."),
    _MISSING,
)
_KECA = (
    _model("--kernel", metavar="NAME", help="Such as rbf, linear or precomputed."),
    _model("--gamma", type=float, help="The kernel's inverse width, or estimated."),
    _model("--n-landmarks", type=int, help="How many rows approximate the kernel."),
)
_CNMF = (_LOSS, _MISSING, _NEGATIVE, *_RESTARTED)
_NMF = (
    _model("--solver", type=Choice(["auto", "mu"]), help="mu: multiplicative updates."),
    _model("--init", metavar="nndsvd|nndsvda|random|rows", help="The start, unless --W or --H."),
    _model("--alpha-W", "alpha_W", type=float, help="The penalty on the scores."),
    _model("--alpha-H", "alpha_H", type=number_or_word, metavar="X|same", help="The penalty on H."),
    _model("--l1-ratio", type=float, help="The share of the penalties that is L1."),
    _model("--fixed-components", type=integers, metavar="I,J", help="Rows of --H to keep, from 0."),
    _SUM_TO_ONE,
)
_METHOD = _model(
    "--method",
    type=Choice(["auto", "anchors", "purified", "min-volume"]),
    help="anchors suits fixed sources, purified those that vary from row to row, and "
    "min-volume those of which no row is pure.",
)
_UNMIX = (_METHOD, _NEGATIVE, _SUM_TO_ONE, CHECKPOINT, SEED)
_METRIC = _model("--metric", type=Choice(["euclidean", "cosine"]), help="The distance.")
_KMEANS = (_METRIC, *_CENTRES, *_RESTARTED)
_FCM = (
    _model(
        "--m",
        type=number_or_word,
        metavar="FLOAT|auto",
        help="The fuzziness, above 1. auto takes 2, or less if the centres would merge.",
    ),
    _model("--membership-tol", type=float, help="Stop when no membership moves further."),
    *_CENTRES,
    *_RESTARTED,
)
SUMMARIES = {
    "mvca": "Find the axes that hold most of the mean vector.",
    "pca": "Find the axes that hold most of the variance.",
    "keca": "Find the axes of a kernel that hold most of the entropy.",
    "nmf": "Factor the rows into non-negative parts.",
    "cnmf": "Find the non-negative parts that recur over many starts.",
    "unmix": "Find the pure sources of which the rows are mixtures.",
    "kmeans": "Put each row in one of k clusters.",
    "fcm": "Give each row a membership in each of k clusters.",
}


@dataclass(frozen=True)
class MethodCommand:
    """What the command line needs to know of one estimator."""

    command: str
    #: The name of the class in `mvca_dask`.
    estimator: str
    #: The flag for k, which `sweep` replaces with its own.
    size: Flag
    parameters: tuple[Flag, ...]
    fit_parameters: tuple[Flag, ...] = _WEIGHTS
    #: What a saved result holds for each row.
    rows: tuple[str, ...] = ("scores",)
    #: Whether `mvca-dask sweep` has a subcommand for it.
    sweeps: bool = True

    @property
    def factorises(self) -> bool:
        return _NEGATIVE in self.parameters


#: What stands for the method in a command that fits no model.
NO_METHOD = MethodCommand("", "Matrix", _COMPONENTS, (), (), rows=())
METHODS = (
    MethodCommand("mvca", "MVCA", _AXES, _MVCA),
    MethodCommand("pca", "PCA", _AXES, (*_PCA, *_MVCA)),
    MethodCommand("keca", "KernelECA", _COMPONENTS, (*_KECA, SEED), sweeps=False),
    MethodCommand("nmf", "NMF", _COMPONENTS, (*_NMF, *_CNMF), (*_WEIGHTS, ENTRY_WEIGHT, *_STARTS)),
    MethodCommand("cnmf", "ConsensusNMF", _COMPONENTS, _CNMF),
    MethodCommand("unmix", "Unmixing", _COMPONENTS, _UNMIX),
    MethodCommand("kmeans", "KMeans", _CLUSTERS, _KMEANS, rows=("labels",)),
    MethodCommand("fcm", "FuzzyCMeans", _CLUSTERS, _FCM, rows=("labels", "memberships")),
)
