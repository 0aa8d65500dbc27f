"""The base of every estimator: taking input, applying a fitted model to rows, and saving it."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from inspect import signature
from numbers import Real
from typing import Any, ClassVar, Self, TypeVar

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import DTypeLike
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, estimator_html_repr
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs
from mvca_dask._core.settings import scratch_folder
from mvca_dask._engine.dataset import WEIGHTS, Dataset
from mvca_dask._engine.mapping import PerRow, per_row
from mvca_dask._engine.progress import showing
from mvca_dask._engine.session import Job, run_job
from mvca_dask._estimators import annotation, display, parameters, tracing
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._matrix import annotations
from mvca_dask._matrix.aligned import column_weights, open_aligned
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import as_matrix, is_list_of_sources, open_like
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._methods import linear
from mvca_dask._storage.exports import plan
from mvca_dask._storage.results import LastPass, Result, check_result, write_result

__all__ = ["Estimator", "PathLike", "PerRow"]

PathLike = str | os.PathLike[str]
Model = TypeVar("Model", bound="Estimator")
#: The steps of a pipeline with their names. A model that is in no pipeline has the name None.
Steps = Sequence[tuple[str | None, "Estimator"]]

#: The fitted values that are saved with every method's own.
_COMMON_VALUES = ("relative_error", "n_passes", "warnings")


class NotConverged(FitWarning, ConvergenceWarning):  # type: ignore[misc]
    """A fit stopped early. A filter for our FitWarning or for scikit-learn's warning catches it."""


@dataclass(frozen=True)
class Fitted:
    """What a fit found."""

    #: The fitted attributes, named without their last underscore. "memory" is what `partial_fit`
    #: needs of the rows so far. A name that starts with an underscore is set as it is.
    values: Mapping[str, Any]
    n_passes: int
    notes: Sequence[Warning] = ()
    #: Reorders and rescales the last pass's per-row results as the components were after it.
    arrange: Callable[[PerRow], PerRow] | None = None


class Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A subclass declares what is saved, and implements `_plan` and `_results_for`."""

    #: The fitted arrays with their dimensions, and the other fitted values, named without their
    #: last underscore. Those that a model lacks are not saved. The first array with dimensions
    #: ("component", "feature") holds the model's components or centres.
    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]]
    _VALUES: ClassVar[tuple[str, ...]]
    #: Its command, and its key in an AnnData, if that is not the class's name in lower case.
    _KEY: ClassVar[str] = ""
    #: The names of what `_results_for` gives by default.
    _ROWS: ClassVar[tuple[str, ...]] = ("scores",)

    relative_error_: float
    feature_weight_: Array
    _recipe: Recipe
    _memory: State

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in vars(cls).keys() & {"transform", "fit_transform"}:
            setattr(cls, name, _with_row_names(vars(cls)[name]))

    def fit(
        self, X: Any, y: None = None, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Self:
        """Fit to X, which is whatever :func:`open_matrix` takes, or its result.

        Parameters
        ----------
        sample_weight : array of shape (n,), optional
            How often each row counts. It may be lazy, and may index the source's rows.
        feature_weight : array of shape (d,), "duration" or "decay", optional
            What each column's squared error counts for: an inverse variance, or an area. It
            applies after `scale`. Centres, means and reconstructions stay in the units of X. The
            words give a BIDS image's frames their durations, or those shortened by decay.
        """
        matrix = as_matrix(numeric(X))
        job = self._plan(matrix, sample_weight=sample_weight, feature_weight=feature_weight)
        return self._set_fitted(run_job(job), matrix)

    def fit_transform(self, X: Any, y: None = None, **fit_params: Any) -> PerRow:
        """Fit, and return what `transform` gives for X."""
        matrix = as_matrix(numeric(X))
        scores: PerRow = self.fit(matrix, **fit_params).transform(matrix)
        if isinstance(scores, pd.DataFrame) and isinstance(X, pd.DataFrame):
            scores.index = X.index
        return scores

    def align(self, X: Any, missing: str = "raise") -> Matrix:
        """Return X in the model's columns, matched by name and prepared as the fit's were.

        Parameters
        ----------
        X : matrix
            A raw source, or several. Columns that the model does not know are left out.
        missing : {"raise", "zero", "always-zero"}, default "raise"
            What to do about columns that X lacks. "zero" fills them unless most are absent.
        """
        check_is_fitted(self)
        return open_like(numeric(X), self._recipe, owner=type(self).__name__, missing=missing)

    def annotate(
        self,
        adata: Any,
        key: str | None = None,
        *,
        variable: str | None = None,
        missing: str = "raise",
    ) -> None:
        """Apply the model to an AnnData, and put the results where scanpy looks for them.

        Scores and memberships go to ``obsm["X_" + key]``, labels to ``obs[key]``, and components
        to ``varm[key]``, or ``varm["PCs"]`` for the key "pca". ``uns[key]`` describes the scores.

        Parameters
        ----------
        adata : AnnData
            Its values must be as those of the fit's source were: logs are not taken twice.
        key : str, optional
            By default the method's command, such as "pca".
        variable : str, optional
            What to apply it to, such as "obsm/X_pca". By default what it was fitted to:
            scores are taken only from the model that gave the fit's, and not from another tool.
        missing
            As in :meth:`align`.
        """
        check_is_fitted(self)
        if not hasattr(adata, "obsm"):
            raise InputError(f"annotate takes an AnnData, not a {type(adata).__name__}.")
        if variable is None:
            variable = annotation.default_variable(self, adata)
        owner = type(self).__name__
        matrix = open_like(adata, self._recipe, owner=owner, variable=variable, missing=missing)
        of_genes = not str(matrix._origin.name).startswith("obs")
        rows, components = self._results_for(matrix), tracing.components_of(self, key)
        annotation.annotate(adata, rows, components, tracing.digest_of(self), of_genes=of_genes)

    @property
    def feature_annotations_(self) -> pd.DataFrame:
        """What the fit's source said of the columns that `top_features` names."""
        return annotations.of_features(tracing.traced_back(self).features)

    def top_features(self, n: int = 10, contrast: bool = False) -> pd.DataFrame:
        """Return the n weights of each component or centre that are largest in magnitude.

        The table has the columns ``component``, ``feature`` and ``weight``. With `contrast`, they
        are ranked by how far they exceed their mean in the other components, which is then the
        column ``contrast``. A model of another's scores, as in a pipeline, names the columns of
        that one's input.
        """
        check_is_fitted(self)
        if (found := tracing.traced_back(self)).vectors is None:
            raise InputError(f"The axes of {type(self).__name__} do not lie among the columns.")
        return display.top_features(
            found.vectors,
            found.features,
            parameters.count("n", n),
            contrast=parameters.flag("contrast", contrast),
            signed=hasattr(self, "cluster_centers_"),
        )

    def save(
        self,
        path: PathLike,
        X: Any = None,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        **transform_params: Any,
    ) -> None:
        """Save the model as a zarr group, which :func:`load` and ``xarray.open_zarr`` open.

        Parameters
        ----------
        path : path or URL
            The group appears whole or not at all.
        X : matrix, optional
            Also write its scores, labels or memberships, in bounded memory.
        overwrite : bool, default False
            Replace an earlier result. Nothing else is ever replaced.
        storage_options : dict, optional
            What fsspec needs to write to a URL. It is not saved.
        **transform_params
            Passed on as to `transform`.
        """
        if X is None and transform_params:
            raise InputError(f"{', '.join(transform_params)} has no meaning without X.")
        matrix = None if X is None else self._matrix_like_fit(X)
        writing: dict[str, Any] = {"overwrite": overwrite, "storage_options": storage_options}
        save_steps([(None, self)], path, matrix, transform_params=transform_params, **writing)

    def export(
        self, path: PathLike, X: Any, *, overwrite: bool = False, **transform_params: Any
    ) -> None:
        """Write X's scores, labels or memberships in the format of the path's suffix.

        Each source of a stack gets an image of its own. With ``distances=True``, the methods that
        cluster add each row's ``distance`` to its centre, and with ``shares=True`` the
        factorisations add their `shares`. If X is another model's scores, an ``.h5ad`` file gets
        those too, with that model's axes.
        """
        matrix = self._matrix_like_fit(X)
        plan(path, matrix, result_names(self._ROWS, transform_params), overwrite=overwrite)
        rows = checked_results(self, matrix, transform_params)
        with showing(type(self).__name__, "writing the results"):
            tracing.export_results(self, rows, matrix, path, matrix, overwrite=overwrite)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # A lazy result is a graph that reads the input, and a pickled model must need neither.
        state = super().__getstate__()
        return {name: value for name, value in state.items() if not isinstance(value, da.Array)}

    def _repr_html_(self) -> str | None:
        if get_config()["display"] == "text":
            return None
        if hasattr(self, "n_passes_"):
            return display.summary_html(self)
        return str(estimator_html_repr(self))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        bundle = {"text/plain": repr(self)}
        if (html := self._repr_html_()) is not None:
            bundle["text/html"] = html
        return bundle

    def _plan(
        self, matrix: Matrix, *, sample_weight: Any = None, feature_weight: Any = None
    ) -> Job[Fitted]:
        """Check the parameters and plan a fit, given the arguments of `fit`. Nothing is read."""
        raise NotImplementedError

    def _results_for(self, matrix: Matrix) -> dict[str, PerRow]:
        """Return the scores, labels or memberships that are saved for the rows, by name."""
        raise NotImplementedError

    def _saved_arrays(self) -> dict[str, tuple[tuple[str, ...], Any]]:
        """Return each array to save, with its dimensions. Extend it for what `_ARRAYS` omits."""
        dims = self._ARRAYS | {"feature_weight": ("feature",)}
        found = {name: getattr(self, f"{name}_", None) for name in dims}
        return {name: (dims[name], array) for name, array in found.items() if array is not None}

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        """Return the fitted values, given those saved. Extend it for what old files lack."""
        return fitted

    @property
    def _n_features_out(self) -> int:
        """The number of components or clusters. `get_feature_names_out` asks for this name."""
        name, dims = next(item for item in self._ARRAYS.items() if "component" in item[1])
        return int(getattr(self, f"{name}_").shape[dims.index("component")])

    def _matrix_like_fit(self, X: Any) -> Matrix:
        """Open X with its columns chosen and prepared as the fit's were."""
        check_is_fitted(self)
        return as_matrix(numeric(X), self._recipe, owner=type(self).__name__)

    def _set_fitted(self, fitted: Fitted, matrix: Matrix | None = None) -> Self:
        """Take a finished fit's values and give its warnings, so a failed fit changes nothing.

        `matrix` is what was fitted. `partial_fit` leaves it out, to keep the model's columns.
        """
        recipe = self._recipe if matrix is None else matrix._recipe
        recipe = replace(recipe, raw=annotations.loaded(recipe.raw))
        filter_known = recipe.history.rows_before or recipe.history.min_nonzero
        if matrix is not None and matrix._samples.keep is not None and not filter_known:
            recipe = recipe.noting(rows_before=matrix._samples.size)
        self._become(recipe, fitted.values, fitted.n_passes, [str(note) for note in fitted.notes])
        for note in fitted.notes:
            warnings.warn(note, stacklevel=3)
        return self

    def _become(
        self, recipe: Recipe, fitted: Mapping[str, Any], n_passes: int, notes: list[str]
    ) -> None:
        """Replace all the fitted attributes."""
        for stale in ("feature_names_in", "labels", *_COMMON_VALUES, *self._ARRAYS, *self._VALUES):
            self.__dict__.pop(f"{stale}_", None)
        values = {"feature_weight": np.ones(recipe.features.n_kept), **fitted}
        self._recipe, self._memory = recipe, values.pop("memory", {})
        for name, value in values.items():
            setattr(self, name if name.startswith("_") else f"{name}_", value)
        self.n_features_in_: int = recipe.features.n_kept
        self.n_passes_: int = n_passes
        self.warnings_: tuple[str, ...] = tuple(notes)
        if (names := recipe.features.names) is not None:
            self.feature_names_in_ = np.asarray(names).astype(object)


def _with_row_names(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `transform` so that pandas output has the names of X's rows.

    The output is also marked as this model's. A model that is fitted to it records that, and so
    can find the right scores in an AnnData, and name the columns behind them.
    """

    @wraps(method)
    def named(self: Estimator, X: Any, *arguments: Any, **options: Any) -> Any:
        output = method(self, X, *arguments, **options)
        tracing.note_output(self, output)
        if not isinstance(output, pd.DataFrame):
            return output
        if isinstance(X, pd.DataFrame):
            output.index = X.index
        elif not isinstance(X, np.ndarray):
            index = display.row_index(self._matrix_like_fit(X)._samples)
            output.index = output.index if index is None else index
        return output

    return named


def apply_to_rows(
    model: Estimator,
    dataset: Dataset,
    function: Callable[[Block], Array],
    n_columns: int | None,
    dtype: DTypeLike | None = None,
    needs: Needs | None = None,
) -> PerRow:
    """Apply a function to every block, to give (n, `n_columns`), or (n,) if that is None.

    By default the result has the rows' type, and a task holds three copies of the components.
    """
    needs = needs or Needs(task=SCRATCH_BYTES // 2 + 24 * model._n_features_out * dataset.shape[1])
    name = f"{type(model).__name__.lower()}-rows"
    return per_row(dataset, function, n_columns, dtype or dataset.dtype, needs=needs, name=name)


def reconstruct(
    model: Estimator, scores: Any, components: Array, mean: Array | None = None
) -> PerRow:
    """Return ``scores @ components + mean``, (n, d), for `inverse_transform`."""
    matrix = as_matrix(numeric(scores))
    if matrix.shape[1] != len(components):
        raise InputError(
            f"X has {matrix.shape[1]} columns of scores, but the model has {len(components)}."
        )
    expand, needs = partial(linear.expand, components, mean), Needs(task=components.nbytes)
    return apply_to_rows(model, matrix._dataset, expand, components.shape[1], needs=needs)


def kept_weights(model: Estimator, feature_weight: Any, matrix: Matrix) -> Array:
    """Return the column weights of the rows so far. `partial_fit` may only repeat them."""
    given = (
        model.feature_weight_ if feature_weight is None else column_weights(feature_weight, matrix)
    )
    if not np.allclose(given, model.feature_weight_, rtol=1e-6, atol=0):
        raise InputError("feature_weight differs from that of the earlier rows. Leave it out.")
    return model.feature_weight_


def kept_sums(model: Estimator, remedy: str = "Fit all the rows anew.") -> State:
    """Return the sums over the rows so far, to which `partial_fit` adds new rows."""
    memory: State = getattr(model, "_memory", {})
    if not memory:
        raise InputError(
            f"This {type(model).__name__} did not keep the sums of its rows, which partial_fit "
            f"needs. {remedy}"
        )
    return memory


@contextmanager
def fit_with_results(
    model: Estimator, matrix: Matrix, **fit_params: Any
) -> Iterator[dict[str, PerRow]]:
    """Fit an iterative model, and yield the per-row results that its last pass found.

    They are lazy, and read scratch files that last as long as the block. There are none unless
    `max_passes` told the fit which pass was its last.
    """
    with scratch_folder() as folder:
        last_pass = LastPass(folder)
        fit_params["last_pass"] = last_pass
        model._set_fitted(run_job(model._plan(matrix, **fit_params)), matrix)
        yield last_pass.rows


def save_steps(
    steps: Steps,
    path: PathLike,
    matrix: Matrix | None,
    rows: dict[str, PerRow] | None = None,
    transform_params: Mapping[str, Any] | None = None,
    **writing: Any,
) -> None:
    """Save a model or a pipeline, and with `matrix`, what the last step gives for it.

    `matrix` is the first step's input. `rows` are those results, if the caller has them already.
    """
    *earlier, (name, model) = steps
    check_is_fitted(model)
    if matrix is None:
        rows = {}
    elif rows is None:
        check_result(path, matrix._origin, **writing)
        last_input = transform_through(earlier, matrix, model)
        rows = checked_results(model, last_input, transform_params or {})
    result = replace(_as_result(model), rows=rows)
    if name is not None:
        names = tuple(str(name) for name, _ in steps)
        result = replace(result, names=names, earlier=tuple(_as_result(m) for _, m in earlier))
    write_result(result, path, matrix=matrix, **writing)


def transform_through(steps: Steps, matrix: Matrix, following: Estimator | None) -> Matrix:
    """Transform a matrix by each step in turn, and open the scores for the model that follows."""
    scores: Any = matrix
    for _, model in steps:
        scores = model.transform(scores)
    return as_matrix(scores, None if following is None else following._recipe)


def checked_results(
    model: Estimator, matrix: Matrix, transform_params: Mapping[str, Any]
) -> dict[str, PerRow]:
    """Return the rows' results. Refuse parameters that this kind of model does not take."""
    if unknown := transform_params.keys() - signature(model._results_for).parameters.keys():
        raise InputError(f"{type(model).__name__} takes no {', '.join(sorted(unknown))}.")
    return model._results_for(matrix, **transform_params)


def _as_result(model: Estimator) -> Result:
    names = [name for name in (*model._VALUES, *_COMMON_VALUES) if hasattr(model, f"{name}_")]
    values = {name: getattr(model, f"{name}_") for name in names}
    method, given = parameters.as_saved(model)
    return Result(method, given, model._saved_arrays(), values, model._recipe, memory=model._memory)


def result_names(usual: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    """Return the names of the rows' results, with those that these options ask for."""
    asked = {"distance": options.get("distances"), "shares": options.get("shares")}
    return [*usual, *(name for name, wanted in asked.items() if wanted)]


def numeric(X: Any) -> Any:
    """Check an array or a list as scikit-learn does. Any other input is returned unread."""
    bare = hasattr(X, "__array__") and not hasattr(X, "shape") and not isinstance(X, Mapping)
    if not (bare or type(X) in (np.ndarray, list, tuple)) or is_list_of_sources(X):
        return X
    try:
        return check_array(X, ensure_all_finite=False, allow_nd=True)
    except ValueError as error:
        # Its message for an array of one dimension would print the array.
        lines = str(error).splitlines()
        raise InputError(" ".join(dict.fromkeys([lines[0], lines[-1]]))) from error


def weighted(matrix: Matrix, sample_weight: Any, **others: Any) -> Dataset:
    """Return the matrix's dataset with the rows' weights, and with `others` as further fields."""
    if sample_weight is None:
        return replace(matrix._dataset, **others)
    if isinstance(sample_weight, Real):
        sample_weight = np.broadcast_to(float(sample_weight), matrix._dataset.source.shape[:1])
    weights = open_aligned(sample_weight, matrix, WEIGHTS, n_columns=1)
    return replace(matrix._dataset, weights=weights, **others)
