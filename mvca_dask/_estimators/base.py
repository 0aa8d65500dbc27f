"""What every estimator shares: taking input, applying a model to rows, and saving."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from inspect import signature
from numbers import Real
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.passes import Needs
from mvca_dask._engine.dataset import WEIGHTS, Dataset
from mvca_dask._engine.mapping import PerRow, per_row
from mvca_dask._engine.session import Job, run_job
from mvca_dask._estimators import parameters, saving
from mvca_dask._estimators.display import Displayed, annotate, row_index, top_features, variable_in
from mvca_dask._estimators.saving import PathLike
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._matrix.aligned import open_aligned
from mvca_dask._matrix.lineage import labelled_like, note_model
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import MISSING, as_matrix, open_like
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._matrix.stacking import is_list_of_sources
from mvca_dask._methods import linear
from mvca_dask._storage.exports.pieces import Fit
from mvca_dask._storage.results import Result, check_output, write_result

__all__ = ["Estimator", "PathLike", "PerRow"]


class NotConverged(FitWarning, ConvergenceWarning):  # type: ignore[misc]
    """Caught by a filter for either kind."""


@dataclass(frozen=True)
class Fitted:
    """What a fit found."""

    #: The fitted attributes, by their names without the last underscore.
    values: Mapping[str, Any]
    n_passes: int
    notes: Sequence[Warning] = ()
    #: Turns results that the last pass found for the rows into those of the finished model.
    arrange: Callable[[PerRow], PerRow] | None = None


class Estimator(Displayed, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    #: The fitted arrays with their dimensions, and the other fitted values, as they are saved.
    _ARRAYS: ClassVar[dict[str, tuple[str, ...]]]
    _VALUES: ClassVar[tuple[str, ...]]
    #: Fitted values that a model may lack, with the dimensions of those that are arrays. An
    #: earlier release saved none of them, and only `rescale` gives the arrays.
    _OPTIONAL: ClassVar[dict[str, tuple[str, ...]]] = {
        "relative_error": (),
        "reference_curves": ("component", "feature"),
        "misfits": ("component",),
    }
    relative_error_: float
    n_components: Any
    n_components_: int
    #: Its command, and its name in an AnnData, if not the class's name in lower case.
    _KEY: ClassVar[str] = ""
    _memory: State

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in vars(cls).keys() & {"transform", "fit_transform"}:
            setattr(cls, name, _with_row_names(vars(cls)[name]))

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
        missing = parameters.choice("missing", missing, MISSING)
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
            variable = variable_in(adata, self._recipe, self._was_fitted_to)
        owner = type(self).__name__
        matrix = open_like(adata, self._recipe, owner=owner, variable=variable, missing=missing)
        of_genes = not str(matrix._origin.name).startswith("obs")
        about = {
            name: getattr(self, f"explained_{name}_")
            for name in ("variance", "variance_ratio")
            if hasattr(self, f"explained_{name}_")
        }
        rows, fit = self._results_for(matrix), fit_of(self, key)
        annotate(adata, rows, fit, digest_of(self), about, of_genes=of_genes)

    def top_features(self, n: int = 10) -> pd.DataFrame:
        """Return the ``component``, ``feature`` and ``weight`` of each one's n largest, by size."""
        check_is_fitted(self)
        if (vectors := fit_of(self).vectors) is None:
            raise InputError(f"The axes of {type(self).__name__} do not lie among the columns.")
        return top_features(vectors, self._recipe.features, parameters.count("n", n))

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
        check_is_fitted(self)
        if X is None and transform_params:
            raise InputError(f"{', '.join(transform_params)} has no meaning without X.")
        matrix = None if X is None else self._matrix_like_fit(X)
        check_output(path, overwrite=overwrite, matrix=matrix, storage_options=storage_options)
        rows = {} if matrix is None else results_of(self, matrix, **transform_params)
        write_result(
            result_of(self, rows),
            path,
            matrix=matrix,
            overwrite=overwrite,
            storage_options=storage_options,
        )

    def export(
        self, path: PathLike, X: Any, *, overwrite: bool = False, **transform_params: Any
    ) -> None:
        """Write X's scores, labels or memberships in the format of the path's suffix.

        Each source of a stack gets an image of its own. With ``distances=True``, the methods that
        cluster add each row's ``distance`` to its centre.
        """
        matrix = self._matrix_like_fit(X)
        rows = results_of(self, matrix, **transform_params)
        saving.export(type(self).__name__, rows, fit_of(self), matrix, path, overwrite)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of `transform`'s columns, such as ``pca0``."""
        check_is_fitted(self)
        if input_features is not None:
            if not np.array_equal(
                getattr(self, "feature_names_in_", input_features), input_features
            ):
                raise InputError("input_features is not equal to feature_names_in_.")
            if len(input_features) != self.n_features_in_:
                raise InputError(
                    "input_features should have length equal to number of features "
                    f"({self.n_features_in_}), got {len(input_features)}."
                )
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{index}" for index in range(self._width)], dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # A lazy result is a graph that reads the input, and a pickled model must need neither.
        state = super().__getstate__()
        return {name: value for name, value in state.items() if not isinstance(value, da.Array)}

    @property
    def _width(self) -> int:
        """The number of `transform`'s columns."""
        return self.n_components_

    def _saved_arrays(self) -> dict[str, tuple[tuple[str, ...], Any]]:
        arrays = self._ARRAYS | {name: dims for name, dims in self._extras().items() if dims}
        return {name: (dims, getattr(self, f"{name}_")) for name, dims in arrays.items()}

    def _extras(self) -> dict[str, tuple[str, ...]]:
        return {name: dims for name, dims in self._OPTIONAL.items() if hasattr(self, f"{name}_")}

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        """Return the fitted values, given what was saved of them."""
        return fitted

    def _left_over(self) -> Array:
        """Return what the first 0, 1, …, k components leave, where they are nested."""
        raise NotImplementedError

    def _truncate(self, k: int) -> None:
        """Keep only the leading components, where they do not depend on how many there are."""
        held = self.eigenvalues_ if hasattr(self, "eigenvalues_") else self.explained_variance_
        left, dropped = self.relative_error_**2, held[k:].sum() / (held.sum() or 1)
        self.relative_error_ = float(np.sqrt(left + (1 - left) * dropped))
        for name, dims in self._ARRAYS.items():
            if "component" in dims:
                kept = getattr(self, f"{name}_").take(range(k), axis=dims.index("component"))
                setattr(self, f"{name}_", kept)
        self.n_components = self.n_components_ = k

    def _results_for(self, matrix: Matrix) -> dict[str, PerRow]:
        return {"scores": self._transform(matrix)}

    def _transform(self, matrix: Matrix) -> PerRow:
        raise NotImplementedError

    def _was_fitted_to(self, X: Any) -> bool:
        """Whether rows get the fit's labels or its objective, which only clusters can tell."""
        if not hasattr(self, "cluster_centers_"):
            return False
        labels = getattr(self, "labels_", ())
        if len(labels) == len(X) and np.array_equal(labels, self.predict(X)):
            return True
        objective = self.inertia_ if hasattr(self, "inertia_") else self.objective_
        return bool(np.isclose(-self.score(X), objective, rtol=1e-5, atol=0))

    def _scores_for(self, X: Any) -> PerRow:
        matrix = self._matrix_like_fit(X)
        return labelled_like(matrix, self._transform(matrix))

    def _remembered(self) -> State:
        memory: State = getattr(self, "_memory", {})
        if not memory:
            raise InputError(
                f"This {type(self).__name__} did not keep the sums of its rows, which partial_fit "
                "needs. Fit all the rows anew, and give MVCA or PCA solver='tall'."
            )
        return memory

    def _updated(self, fitted: Fitted) -> Self:
        _conclude(self, self._recipe, fitted)
        return self

    def _matrix_like_fit(self, X: Any) -> Matrix:
        check_is_fitted(self)
        return as_matrix(numeric(X), self._recipe, owner=type(self).__name__)

    def _per_row(
        self,
        dataset: Dataset,
        function: Callable[[Block], Array],
        n_columns: int | None,
        dtype: DTypeLike | None = None,
        needs: Needs | None = None,
    ) -> PerRow:
        selection = dataset
        return per_row(
            dataset,
            function,
            n_columns,
            dtype or selection.dtype,
            needs=needs or Needs(task=SCRATCH_BYTES // 2 + 24 * self._width * selection.shape[1]),
            name=f"{type(self).__name__.lower()}-rows",
        )

    def _scores(self, X: Any) -> Dataset:
        check_is_fitted(self)
        matrix = as_matrix(numeric(X))
        if matrix.shape[1] != self._width:
            raise InputError(
                f"X has {matrix.shape[1]} columns of scores, but the model has {self._width}."
            )
        return matrix._dataset

    def _expand(self, scores: Dataset, components: Array, origin: Array | None = None) -> PerRow:
        expand, needs = partial(linear.expand, components, origin), Needs(task=components.nbytes)
        return self._per_row(scores, expand, components.shape[1], needs=needs)

    def _job(self, matrix: Matrix, *, sample_weight: Any = None) -> Job[Fitted]:
        """Check the parameters and plan a fit, given the arguments of `fit`. Nothing is read."""
        raise NotImplementedError

    def _fit(self, X: Any, **fit_params: Any) -> Self:
        matrix = as_matrix(numeric(X))
        conclude(self, matrix, run_job(self._job(matrix, **fit_params)))
        return self

    def _become(
        self, recipe: Any, fitted: Mapping[str, Any], n_passes: int, notes: list[str]
    ) -> None:
        for stale in ("feature_names_in", "labels", *self._OPTIONAL):
            self.__dict__.pop(f"{stale}_", None)
        for name, value in {"memory": {}, **fitted}.items():
            setattr(self, "_memory" if name == "memory" else f"{name}_", value)
        self._recipe = recipe
        self.n_features_in_: int = recipe.features.n_kept
        self.n_passes_: int = n_passes
        self.warnings_: tuple[str, ...] = tuple(notes)
        if (names := recipe.features.names) is not None:
            self.feature_names_in_ = np.asarray(names).astype(object)


def _with_row_names(method: Callable[..., Any]) -> Callable[..., Any]:
    """Name the rows of pandas output, and note whose results an array holds."""

    @wraps(method)
    def named(self: Estimator, X: Any, *arguments: Any, **options: Any) -> Any:
        output = method(self, X, *arguments, **options)
        if not isinstance(output, pd.DataFrame):
            note_model(output, digest_of(self))
        elif isinstance(X, pd.DataFrame):
            output.index = X.index
        elif not isinstance(X, np.ndarray):
            index = row_index(self._matrix_like_fit(X)._samples)
            output.index = output.index if index is None else index
        return output

    return named


# Estimators are public, so what only the package needs of one is reached through these.


def job_of(model: Estimator, matrix: Matrix, **fit_params: Any) -> Job[Fitted]:
    return model._job(matrix, **fit_params)


def conclude(model: Estimator, matrix: Matrix, fitted: Fitted) -> None:
    """Make it the fitted model, all at once, so that a fit that fails changes nothing."""
    recipe, samples = matrix._recipe, matrix._samples
    if samples.keep is not None and not (recipe.history.rows_before or recipe.history.min_nonzero):
        recipe = recipe.noting(rows_before=samples.size)
    _conclude(model, recipe, fitted)


def _conclude(model: Estimator, recipe: Recipe, fitted: Fitted) -> None:
    notes = [str(note) for note in fitted.notes]
    model._become(recipe, fitted.values, fitted.n_passes, notes)
    for note in fitted.notes:
        warnings.warn(note, stacklevel=5)


def result_of(model: Estimator, rows: dict[str, PerRow]) -> Result:
    """Return a model as it is saved."""
    extras = [name for name, dims in model._extras().items() if not dims]
    names = *model._VALUES, *extras, "n_passes", "warnings"
    values = {name: getattr(model, f"{name}_") for name in names}
    method, given = saving.identity_of(model)
    saved = method, given, model._saved_arrays(), values, model._recipe, rows
    return Result(*saved, memory=model._memory)


def fit_of(model: Estimator, key: str | None = None) -> Fit:
    vectors = getattr(model, "components_", getattr(model, "cluster_centers_", None))
    return Fit(key or model._KEY or type(model).__name__.lower(), vectors, model._recipe.features)


def digest_of(model: Estimator) -> str:
    """Return a name for a fitted model that saving keeps, from a sample of its values."""
    arrays: list[Any] = [fit_of(model).vectors]
    if arrays[0] is None:
        arrays = [values for _, values in model._saved_arrays().values()]
    samples = [np.asarray(values).flat[:: 1 + np.size(values) // 1024] for values in arrays]
    return hashlib.sha256(np.concatenate(samples).astype("<f8").tobytes()).hexdigest()[:16]


def restore(model: Estimator, result: Result) -> None:
    """Make it the fitted model that was saved."""
    fitted: dict[str, Any] = {name: values for name, (_, values) in result.arrays.items()}
    fitted |= {**result.values, "memory": result.memory}
    if "labels" in result.rows:
        fitted["labels"] = result.rows["labels"]
    fitted = model._restore(fitted, result.recipe.features.n_kept)
    n_passes, notes = fitted.pop("n_passes"), fitted.pop("warnings")
    model._become(result.recipe, fitted, n_passes, notes)


def recipe_fitted_by(model: Estimator) -> Recipe:
    recipe: Recipe = model._recipe
    return recipe


def results_of(model: Estimator, matrix: Matrix, **transform_params: Any) -> dict[str, PerRow]:
    if unknown := transform_params.keys() - signature(model._results_for).parameters.keys():
        raise InputError(f"{type(model).__name__} takes no {', '.join(sorted(unknown))}.")
    return model._results_for(matrix, **transform_params)


def left_over_by(model: Estimator) -> Array:
    return model._left_over()


def truncate(model: Estimator, k: int) -> None:
    model._truncate(k)


def numeric(X: Any) -> Any:
    """Refuse a plain array in scikit-learn's words. Lazy input is left alone, unread."""
    bare = hasattr(X, "__array__") and not hasattr(X, "shape")
    if not (bare or type(X) in (np.ndarray, list, tuple)) or is_list_of_sources(X):
        return X
    try:
        return check_array(X, ensure_all_finite=False, allow_nd=True)
    except ValueError as error:
        # Its message for an array of one dimension would print the array.
        lines = str(error).splitlines()
        raise InputError(" ".join(dict.fromkeys([lines[0], lines[-1]]))) from error


def weighted(matrix: Matrix, sample_weight: Any, **others: Any) -> Dataset:
    """Return the dataset of a matrix and its rows' weights."""
    if sample_weight is None:
        return replace(matrix._dataset, **others)
    if isinstance(sample_weight, Real):
        sample_weight = np.broadcast_to(float(sample_weight), matrix._dataset.source.shape[:1])
    weights = open_aligned(sample_weight, matrix, WEIGHTS, n_columns=1)
    return replace(matrix._dataset, weights=weights, **others)
