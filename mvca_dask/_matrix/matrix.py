"""`Matrix`: a lazy matrix that remembers the shape, labels and origin of its source."""

import html
import math
from dataclasses import replace
from itertools import accumulate, pairwise
from numbers import Integral, Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from mvca_dask._core.block import Array, Source, resolution_of, standard_divisors
from mvca_dask._core.errors import InputError
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.mapping import map_rows
from mvca_dask._matrix import annotations, grouped, statistics, variable_genes
from mvca_dask._matrix import origin as origins
from mvca_dask._matrix import recipe as recipes
from mvca_dask._matrix.axes import Axes, increasing, labelled, unflatten, unflatten_lazily
from mvca_dask._matrix.groups import Groups, along_rows
from mvca_dask._matrix.matching import check_aligned, chosen_places, feature_labels, listed
from mvca_dask._matrix.origin import File, Origin, open_variable
from mvca_dask._matrix.pet import blood_by_frame
from mvca_dask._matrix.recipe import ChooseColumns, Normalize, Recipe, Standardize, Step
from mvca_dask._sources.masks import Places, SparseMask, as_index
from mvca_dask._sources.stack import picked_rows
from mvca_dask._sources.variable import read_all

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_NAMES_SHOWN = 6


class Matrix:
    """A source seen as rows and columns, which are read only when they are needed.

    :func:`open_matrix` makes one, and every estimator takes one. Each step returns a new matrix.
    A step that needs statistics of the rows reads them when it is called. A fitted model applies
    the same steps, with the same statistics, to new data.

    ``M[rows, columns]`` chooses by slice, position, flag or name, and reads nothing.
    """

    def __init__(self, source: Source, samples: Axes, recipe: Recipe, origin: Origin) -> None:
        self._samples = samples
        self._recipe = recipe
        self._origin = origin
        columns = recipe.raw.keep
        self._dataset = Dataset(
            source,
            keep=samples.keep,
            columns=None if columns is None else np.flatnonzero(columns),
            prepare=recipes.Preparation(recipe.steps) if recipe.steps else None,
            address=origin.address,
            n_prepared=recipe.features.n_kept if recipe.has(ChooseColumns) else None,
            fills=source.sparse and any(step.fills for step in recipe.steps),
            n_filled=recipe.n_filled,
        )
        # Statistics are kept, so that the next step need not read the rows again.
        self._column_stats: dict[str, Array] | None = None
        self._row_stats: dict[str, Array] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns, without those that are left out."""
        return self._dataset.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision in which rows are used: float32 or float64."""
        return self._dataset.dtype

    @property
    def feature_names(self) -> Array | None:
        """The name of each column, or None if the source gives none."""
        return self._recipe.features.names

    @property
    def row_names(self) -> Array | None:
        """The name of each row, or None if the source gives none."""
        return self._samples.names

    @property
    def feature_annotations(self) -> "pd.DataFrame":
        """What the source says of each column: anndata's ``var``, symbols, wavelengths."""
        return annotations.of_features(self._recipe.features)

    def row_annotation(self, name: str) -> Array:
        """Read a column of ``obs``, a table's column that is not data, a coordinate, or "source".

        Missing text is None. Of several sources, the annotations that all have are kept.
        """
        return np.array(read_all(self._annotation(name)))

    @property
    def frame_times(self) -> Array | None:
        """When each column's frame starts, in seconds, if a BIDS sidecar says."""
        return self._recipe.features.labels("frame_start")

    @property
    def frame_durations(self) -> Array | None:
        """How long each column's frame lasts, in seconds, if a BIDS sidecar says."""
        return self._recipe.features.labels("frame_duration")

    @property
    def affine(self) -> Array | None:
        """The 4×4 map from an image's voxels to space, or None if the source is no image."""
        geometry = self._origin.geometry
        return None if geometry is None else np.array(geometry["affine"])

    @property
    def parts(self) -> "pd.DataFrame":
        """Each ``source`` of the rows, and the rows at which it has its ``start`` and ``stop``."""
        import pandas as pd

        files = files_of(self)
        edges = np.cumsum([0, *(file.samples.n_kept for file in files)])
        names = [file.name for file in files]
        return pd.DataFrame({"source": names, "start": edges[:-1], "stop": edges[1:]})

    def sampled_blood(self, path: Any) -> Array:
        """Return the mean of a BIDS file's whole-blood samples in each frame, or else NaN.

        If the sidecars of the scan and of the file both declare `Units`, it is in the matrix's.
        """
        return blood_by_frame(path, self._recipe, self._origin.description)

    def __getitem__(self, key: Any) -> "Matrix":
        rows, *columns = key if isinstance(key, tuple) and key else (key,)
        if len(columns) > 1:
            raise InputError("A Matrix has two axes: choose with M[rows, columns].")
        matrix = self
        if (places := _places(rows, self._samples, "rows")) is not None:
            matrix = matrix._with_rows(places)
        places = _places(columns[0], self._recipe.features, "columns") if columns else None
        return matrix if places is None else matrix._with_columns(np.asarray(places))

    # Otherwise NumPy and Python would walk through the rows, one matrix each.
    __iter__ = None

    def normalize(self, norm: str, total: float | str = 1.0) -> "Matrix":
        """Scale each row so that its "l1" or "l2" norm is `total`.

        ``total="median"`` is the median norm of the rows that are not all zero.
        """
        step = Normalize(norm)
        if total == "median" and (self._row_stats is None or self._dataset.in_memory):
            total = statistics.median_norm(self._dataset, norm)
        elif total == "median":
            norms = self._rows()[norm]
            total = float(np.median(norms[norms > 0])) if norms.any() else 1.0
        if not isinstance(total, Real):
            raise InputError(f"total must be a positive number or 'median', not {total!r}.")
        return with_steps(self, replace(step, row_total=float(total)))

    def log1p(self) -> "Matrix":
        """Take log(1 + x) of every value."""
        return with_steps(self, recipes.Log1p())

    def tfidf(self) -> "Matrix":
        """Weigh counts as scikit-learn's ``TfidfTransformer()`` does."""
        idf = np.log((1 + self.shape[0]) / (1 + self._columns()["nonzero"])) + 1
        return with_steps(self, recipes.ScaleColumns(idf), Normalize("l2"))

    def highly_variable(self, n_top: int, flavor: str = "seurat", by: Any = None) -> "Matrix":
        """Keep the `n_top` most variable columns, as scanpy's ``highly_variable_genes`` does.

        "seurat" takes logged counts, and "pearson_residuals" raw ones. `by` is as in
        :meth:`column_stats`, and serves as scanpy's ``batch_key``.
        """
        n_top, groups = _count("n_top", n_top), self._groups(by)
        if flavor not in variable_genes.FLAVORS:
            raise InputError(f"flavor must be one of {listed(variable_genes.FLAVORS)}.")
        natural = self
        if flavor == "pearson_residuals":
            self._check_counts()
        elif (base := self._log_base) != math.e:
            natural = with_steps(self, recipes.ScaleColumns(np.full(self.shape[1], np.log(base))))
        # Without groups, the pass also finds the statistics that the next step is likely to need.
        unlogged = [False] if flavor != "seurat" else [True] if groups else [False, True]
        tables = grouped.column_stats(natural._dataset, groups, unlogged)
        if groups is None:
            natural._column_stats = {name: values[0] for name, values in tables[0].items()}
        if flavor == "seurat":
            return self._with_columns(variable_genes.by_dispersion(tables[-1], groups, n_top))
        chosen = variable_genes.by_residuals(self._dataset, tables[0], groups, n_top)
        return self._with_columns(chosen)

    def pearson_residuals(self, theta: float = variable_genes.THETA) -> "Matrix":
        """Replace counts by their residuals, as scanpy's ``normalize_pearson_residuals`` does.

        `theta` is the negative binomial's dispersion, and infinity gives Poisson's. The residuals
        are dense, and are clipped to ±√N. Those of a row or a column with no counts are 0.
        """
        if not (isinstance(theta, Real) and theta > 0):
            raise InputError(f"theta must be a positive number, not {theta!r}.")
        self._check_counts()
        shares, limit = variable_genes.count_shares(self._columns()), self.shape[0] ** 0.5
        return with_steps(self, recipes.PearsonResiduals(shares, float(theta), limit))

    def standardize(self, max_value: float | None = None, center: bool = True) -> "Matrix":
        """Give each column mean 0 and variance 1, and clip to ±`max_value`, as scanpy's ``scale``.

        A column that is constant but for rounding stays constant. Without `center`, zeros stay
        zeros, so NMF takes the result, and only values above `max_value` are clipped. With it,
        sparse rows stay sparse for PCA, and for other methods each block is made dense.
        """
        if max_value is not None and not (isinstance(max_value, Real) and 0 < max_value < np.inf):
            raise InputError(f"max_value must be a positive number, not {max_value!r}.")
        self._recipe.check_keeps_scale("standardize")
        stats = self._columns()
        mean = np.nan_to_num(stats["mean"])  # It is NaN for a column with no known value.
        deviation = standard_divisors(mean, stats["var"], resolution(self))
        if center:
            return with_steps(self, Standardize(mean, deviation, max_value and float(max_value)))
        scaled = with_steps(self, recipes.ScaleColumns(1 / deviation))
        return scaled if max_value is None else with_steps(scaled, recipes.Clip(float(max_value)))

    def column_stats(self, by: Any = None) -> "pd.DataFrame":
        """Return each column's ``count``, ``nonzero``, ``mean``, ``var``, ``min`` and ``max``.

        NaN is left out, and the variance's divisor is the count less 1.

        Parameters
        ----------
        by : str or array, optional
            The name of a :meth:`row_annotation`, or a label for each row, which may be lazy. The
            table is then indexed by group and feature. A row with no label is in no group.
        """
        import pandas as pd

        if (groups := self._groups(by)) is None:
            return pd.DataFrame(self._columns(), self.feature_names)
        (table,), names = grouped.column_stats(self._dataset, groups), self.feature_names
        return grouped.as_frame(table, groups, range(self.shape[1]) if names is None else names)

    def markers(self, by: Any, n: int = 10) -> "pd.DataFrame":
        """Return the n columns that most set each group apart from the other rows.

        The table has ``group``, ``feature``, ``score`` and ``log_fold_change``, as those of
        scanpy's ``rank_genes_groups(method="t-test")``. The score is Welch's t. The fold change
        takes the values for logarithms. `by` is as in :meth:`column_stats`.
        """
        if (groups := self._groups(by)) is None:
            raise InputError("markers needs `by`: the name of an annotation, or the rows' labels.")
        n, (dataset, offset) = _count("n", n), unshifted(self)
        (table,) = grouped.column_stats(dataset, groups)
        table["mean"] += offset
        features = feature_labels(self._recipe.features)
        return grouped.markers(table, groups, features, n, self._log_base)

    def correlate(self, scores: Any) -> Array:
        """Return each column's correlation with each of k scores, (k, d). A constant has NaN.

        `scores` is (n,) or (n, k), and may be lazy, or the name of a :meth:`row_annotation`.
        """
        return self._with_scores(scores).correlations()

    def regress(self, scores: Any) -> Array:
        """Return each column's least-squares coefficients on k scores together, (k, d).

        The fit has an intercept. If the scores sum to a constant, as shares do, that intercept is
        the column's mean. `scores` is as in :meth:`correlate`.
        """
        return self._with_scores(scores).coefficients()

    def row_stats(self) -> "pd.DataFrame":
        """Return each row's ``nonzero``, ``sum``, and ``l1`` and ``l2`` norms, all in memory."""
        import pandas as pd

        return pd.DataFrame(self._rows())

    def to_dask(self) -> da.Array:
        """Return the prepared values, lazily. Sparse rows come as SciPy's CSR arrays."""
        dataset = replace(self._dataset, rules={MAIN: Rule(missing=True)})
        sparse = self._dataset.sparse
        return map_rows(dataset, attrgetter("rows"), self.shape[1], self.dtype, sparse=sparse)

    def _columns(self) -> dict[str, Array]:
        # The caller may have changed an array in memory since it was last read.
        if self._column_stats is None or self._dataset.in_memory:
            (table,) = grouped.column_stats(self._dataset)
            self._column_stats = {name: values[0] for name, values in table.items()}
        return self._column_stats

    def _annotation(self, name: str) -> Any:
        return annotations.of_rows(self._samples, name, files_of(self)[0].name)

    def _groups(self, by: Any) -> Groups | None:
        labels = self._annotation(by) if isinstance(by, str) else by
        return None if by is None else Groups.of(labels, self._samples)

    def _with_scores(self, scores: Any) -> grouped.CrossMoments:
        noted = origins.rows_of(scores)
        if isinstance(scores, Matrix):
            scores, noted = scores.to_dask(), scores._samples
        elif isinstance(scores, str):
            scores = self.row_annotation(scores)
        side = along_rows(scores, self._samples, "scores", noted)
        return grouped.CrossMoments.over(unshifted(self)[0], side)

    @property
    def _log_base(self) -> float:
        """The base that the source declares for its logarithms, or else e."""
        return (
            math.e if self._recipe.has(recipes.Log1p) else self._recipe.history.log_base or math.e
        )

    def _check_counts(self) -> None:
        if self._recipe.has(recipes.Log1p) or self._recipe.history.logged:
            advice = recipes.CHOOSE_LAYER if self._recipe.history.logged else "Leave out log1p."
            raise InputError(f"Pearson residuals are of counts, not of logarithms. {advice}")

    def _rows(self) -> dict[str, Array]:
        if self._row_stats is None or self._dataset.in_memory:
            self._row_stats = statistics.row_stats(self._dataset)
        return self._row_stats

    def _with_columns(self, places: Array) -> "Matrix":
        if len(np.unique(places)) < len(places):
            raise InputError("A column can be chosen only once.")
        steps = self._recipe.steps
        if not steps and (np.diff(places) > 0).all():  # The others need not even be read.
            matrix = revised(self, raw=self._recipe.raw.chosen(places), by_name=True)
        elif steps and isinstance(last := steps[-1], ChooseColumns):
            matrix = revised(self, steps=(*steps[:-1], ChooseColumns(last.columns[places])))
        else:
            matrix = with_steps(self, ChooseColumns(places))
        matrix._column_stats = _taken(self._column_stats, places)
        return matrix

    def _with_rows(self, places: Places) -> "Matrix":
        samples = self._samples
        # A position takes 8 bytes and a flag takes 1, but a range of positions takes none.
        is_light = isinstance(places, range) or 8 * len(places) < samples.size
        if increasing(places):
            if not is_light or isinstance(samples.keep, np.ndarray):
                samples = samples.chosen(places)
            elif len(places) < samples.n_kept:
                samples = replace(samples, keep=SparseMask(samples.located(places), samples.size))
            matrix, index = revised(self, samples), None
        else:
            index = samples.located(places)
            source = picked_rows(self._dataset.source, index)
            origin = Origin(self._origin.description, self._origin.locations)
            matrix = Matrix(source, samples.taken(index), self._recipe, origin)
        origins.note_choice(matrix._samples, self._samples, index)
        matrix._row_stats = _taken(self._row_stats, places)
        return matrix

    def unflatten(self, rows: Any) -> "xr.DataArray":
        """Fold per-row results, of shape (n_rows,) or (n_rows, k), back into the source's shape.

        The result has the source's row axes and their coordinates, then ``component``. Rows that
        were left out hold NaN, or -1 in an array of integers. A dask array stays lazy.
        """
        lazy = isinstance(rows, da.Array)
        rows = rows if lazy else np.asarray(rows)
        if rows.ndim not in (1, 2) or rows.shape[0] != self.shape[0]:
            raise InputError(
                f"unflatten needs a result for each of the {self.shape[0]} rows, "
                f"not an array of shape {rows.shape}."
            )
        folded = unflatten_lazily(rows, self._samples) if lazy else unflatten(rows, self._samples)
        return labelled(folded, self._samples, after=("component",) * (rows.ndim - 1))

    def unflatten_features(self, components: Any) -> "xr.DataArray":
        """Fold components, of shape (n_columns,) or (k, n_columns), back into the source's shape.

        The result has ``component``, then the source's feature axes and their coordinates.
        Columns that were left out hold NaN.
        """
        values = np.asarray(components)
        if values.ndim not in (1, 2) or values.shape[-1] != self.shape[1]:
            raise InputError(
                f"unflatten_features needs a value for each of the {self.shape[1]} columns, "
                f"not an array of shape {values.shape}."
            )
        features = self._recipe.features
        folded = unflatten(values, features, values.ndim - 1)
        return labelled(folded, features, before=("component",) * (values.ndim - 1))

    def __repr__(self) -> str:
        title, facts = self._summary()
        return "\n".join([title, *(f"  {name + ':':8} {text}" for name, text in facts.items())])

    def _repr_html_(self) -> str:
        title, facts = self._summary()
        cell = ' style="text-align: left"'
        rows = "".join(
            f"<tr><th{cell}>{name}</th><td{cell}>{html.escape(text)}</td></tr>"
            for name, text in facts.items()
        )
        return f"<div><strong>{html.escape(title)}</strong><table>{rows}</table></div>"

    def _summary(self) -> tuple[str, dict[str, str]]:
        n_rows, n_columns = self.shape
        kind = f"sparse {self.dtype}" if self._dataset.source.sparse else self.dtype
        facts = {
            "source": self._origin.description,
            "rows": _axes_text(self._samples),
            "columns": _axes_text(self._recipe.features),
        }
        if (names := self.feature_names) is not None:
            shown = [repr(str(name)[:40]) for name in names[:_NAMES_SHOWN]]
            facts["names"] = ", ".join(shown + ["..."] * (len(names) > _NAMES_SHOWN))
        if self._recipe.steps:
            facts["steps"] = self._recipe.words
        return f"Matrix of {n_rows:,} × {n_columns:,} {kind}", facts


def revised(matrix: Matrix, samples: Axes | None = None, **changes: Any) -> Matrix:
    """Return the same source with other rows, or with changes to its recipe."""
    recipe = replace(matrix._recipe, **changes)
    return Matrix(matrix._dataset.source, samples or matrix._samples, recipe, matrix._origin)


def with_steps(matrix: Matrix, *steps: Step) -> Matrix:
    """Add steps. A model of the result then finds the columns of new data by their names."""
    return revised(matrix, steps=(*matrix._recipe.steps, *steps), by_name=True)


def resolution(matrix: Matrix) -> float:
    return resolution_of(matrix.dtype, matrix._dataset.source.dtype)


def files_of(matrix: Matrix) -> list[File]:
    """Return the sources of the rows, each with the mask that its rows have now."""
    origin, keep = matrix._origin, matrix._samples.keep
    if not origin.files:
        name = str(origin.locations[0]) if origin.address else origin.description
        return [File(name, matrix._samples, origin.geometry)]
    if keep is None:
        return list(origin.files)
    edges = pairwise(accumulate((file.samples.size for file in origin.files), initial=0))
    pairs = zip(origin.files, edges, strict=True)
    return [replace(file, samples=replace(file.samples, keep=keep[a:b])) for file, (a, b) in pairs]


def unshifted(matrix: Matrix) -> tuple[Dataset, Array | float]:
    """Return rows and a (d,) offset whose sum is the matrix, with the rows sparse if possible.

    The offset is 0 unless the last step standardizes sparse rows.
    """
    dataset, steps = matrix._dataset, matrix._recipe.steps
    last = steps[-1] if dataset.fills else None
    if not isinstance(last, Standardize) or any(step.fills for step in steps[:-1]):
        return dataset, 0.0
    prepare = recipes.Preparation((*steps[:-1], recipes.SparseStandardize(**vars(last))))
    return replace(dataset, prepare=prepare, fills=False), last.scores(0.0)


def _places(key: Any, axes: Axes, side: str) -> Places | None:
    """Return the positions that one index of ``M[...]`` chooses, or None for all of them."""
    if key is Ellipsis or (isinstance(key, slice) and key == slice(None)):
        return None
    if not len(places := chosen_places(key, axes, side)):
        raise InputError(f"This choice leaves no {side}.")
    if (hasattr(key, "axes") or hasattr(key, "dims")) and key.dtype.kind == "b":
        check_aligned(axes.kept(), Axes.of(open_variable(key)[0], [0]), f"The choice of {side}")
    return places


def _count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def _taken(stats: dict[str, Array] | None, places: Places) -> dict[str, Array] | None:
    return stats and {name: values[as_index(places)] for name, values in stats.items()}


def _axes_text(axes: Axes) -> str:
    sizes = " × ".join(f"{dim} ({size:,})" for dim, size in zip(axes.dims, axes.shape, strict=True))
    return sizes if axes.keep is None else f"{sizes}, with {axes.size - axes.n_kept:,} left out"


def with_notes(matrix: Matrix, source: Any) -> Matrix:
    """Give a matrix what was noted about its source, if that is a model's result."""
    samples, (digest, model) = origins.rows_of(source), origins.model_of(source)
    if samples is not None and (len(samples.dims) > 1 or not samples.coordinates):
        samples = None
    if (samples is None and model is None) or matrix._recipe.positions != (-1,):
        return matrix
    history = replace(matrix._recipe.history, scores_of=digest)
    return revised(matrix, samples and samples.kept(), history=history, producer=model)
