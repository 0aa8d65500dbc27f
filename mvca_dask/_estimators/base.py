"""What every estimator shares: taking input, applying a model to rows, and saving."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import FitWarning, InputError
from mvca_dask._core.reduction import Needs
from mvca_dask._engine.dataset import WEIGHTS, Dataset
from mvca_dask._engine.mapping import PerRow, per_row
from mvca_dask._engine.sharing import Job, run_job
from mvca_dask._estimators import saving
from mvca_dask._estimators.display import Displayed
from mvca_dask._estimators.saving import PathLike
from mvca_dask._kernels.tiles import SCRATCH_BYTES
from mvca_dask._matrix.aligned import open_aligned
from mvca_dask._matrix.matrix import Matrix, recipe_of, selection_of
from mvca_dask._matrix.opening import as_matrix
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._methods import linear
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
    n_components: Any
    n_components_: int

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
        rows = {} if matrix is None else self._results_for(matrix, **transform_params)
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
        """Write X's scores, labels or memberships as NIfTI, Parquet or CSV, by the suffix."""
        matrix = self._matrix_like_fit(X)
        rows = self._results_for(matrix, **transform_params)
        saving.export(type(self).__name__, rows, matrix, path, overwrite)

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
        return {name: (dims, getattr(self, f"{name}_")) for name, dims in self._ARRAYS.items()}

    def _restore(self, fitted: dict[str, Any], n_columns: int) -> dict[str, Any]:
        """Return the fitted values, given what was saved of them."""
        return fitted

    def _left_over(self) -> Array:
        """Return what the first 0, 1, …, k components leave, where they are nested."""
        raise NotImplementedError

    def _truncate(self, k: int) -> None:
        """Keep only the leading components, where they do not depend on how many there are."""
        for name, dims in self._ARRAYS.items():
            if "component" in dims:
                kept = getattr(self, f"{name}_").take(range(k), axis=dims.index("component"))
                setattr(self, f"{name}_", kept)
        self.n_components = self.n_components_ = k

    def _results_for(self, matrix: Matrix) -> dict[str, PerRow]:
        return {"scores": self._transform(matrix)}

    def _transform(self, matrix: Matrix) -> PerRow:
        raise NotImplementedError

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
        selection = dataset.selection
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
        return Dataset(selection_of(matrix))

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
        for stale in ("feature_names_in_", "labels_"):
            self.__dict__.pop(stale, None)
        for name, value in fitted.items():
            setattr(self, f"{name}_", value)
        self._recipe = recipe
        self.n_features_in_: int = recipe.features.n_kept
        self.n_passes_: int = n_passes
        self.warnings_: tuple[str, ...] = tuple(notes)
        if (names := recipe.features.names) is not None:
            self.feature_names_in_ = np.asarray(names).astype(object)


# Estimators are public, so what only the package needs of one is reached through these.


def job_of(model: Estimator, matrix: Matrix, **fit_params: Any) -> Job[Fitted]:
    return model._job(matrix, **fit_params)


def conclude(model: Estimator, matrix: Matrix, fitted: Fitted) -> None:
    """Make it the fitted model, all at once, so that a fit that fails changes nothing."""
    notes = [str(note) for note in fitted.notes]
    model._become(recipe_of(matrix), fitted.values, fitted.n_passes, notes)
    for note in fitted.notes:
        warnings.warn(note, stacklevel=4)


def result_of(model: Estimator, rows: dict[str, PerRow]) -> Result:
    """Return a model as it is saved."""
    values = {name: getattr(model, f"{name}_") for name in (*model._VALUES, "n_passes", "warnings")}
    return Result(*saving.identity_of(model), model._saved_arrays(), values, model._recipe, rows)


def restore(model: Estimator, result: Result) -> None:
    """Make it the fitted model that was saved."""
    fitted: dict[str, Any] = {name: values for name, (_, values) in result.arrays.items()}
    fitted |= result.values
    if "labels" in result.rows:
        fitted["labels"] = result.rows["labels"]
    n_passes, notes = fitted.pop("n_passes"), fitted.pop("warnings")
    fitted = model._restore(fitted, result.recipe.features.n_kept)
    model._become(result.recipe, fitted, n_passes, notes)


def recipe_fitted_by(model: Estimator) -> Recipe:
    recipe: Recipe = model._recipe
    return recipe


def results_of(model: Estimator, matrix: Matrix, **transform_params: Any) -> dict[str, PerRow]:
    return model._results_for(matrix, **transform_params)


def left_over_by(model: Estimator) -> Array:
    return model._left_over()


def truncate(model: Estimator, k: int) -> None:
    model._truncate(k)


def numeric(X: Any) -> Any:
    """Refuse a plain array in scikit-learn's words. Lazy input is left alone, unread."""
    bare = hasattr(X, "__array__") and not hasattr(X, "shape")
    if not (bare or type(X) in (np.ndarray, list, tuple)):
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
        return Dataset(selection_of(matrix), **others)
    if isinstance(sample_weight, Real):
        sample_weight = np.broadcast_to(float(sample_weight), selection_of(matrix).source.shape[:1])
    weights = open_aligned(sample_weight, matrix, WEIGHTS, n_columns=1)
    return Dataset(selection_of(matrix), weights, **others)
