"""The steps of a command that computes: check the outputs, open the input, run, and save."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.methods import MethodCommand
from mvca_dask._cli.program import say, say_written
from mvca_dask._cluster import check_shared_output
from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._engine.progress import showing
from mvca_dask._estimators import base, tracing
from mvca_dask._estimators.loading import steps_of
from mvca_dask._matrix.aligned import column_values, load_array
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import check_aligned, listed
from mvca_dask._matrix.matrix import Matrix, revised, with_steps
from mvca_dask._matrix.opening import open_like
from mvca_dask._matrix.recipe import ChooseColumns, History, Recipe
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import shape_text
from mvca_dask._storage import exports
from mvca_dask._storage.folder import check_apart, check_file
from mvca_dask._storage.group import check_group
from mvca_dask._storage.result_reader import read_result

_ADDED = (flags.DISTANCES, flags.SHARES)
_NAMED_STARTS = ("k-means++", "random")
#: The options whose files go with the input's rows, and which the estimator opens itself.
_PER_ROW = ("sample_weight", "entry_weight", "W")
#: The options that may name a file that is read.
_INPUTS = (
    *("after", "blood", "model", "mask", "feature_scale", "cluster", "init", "feature_weight", "H"),
    *("feature_names", "by", "scores", *_PER_ROW),
)


class CommandRun(ExitStack):
    """One run of a command. It checks its input and outputs before it waits for a cluster."""

    #: The input, before any earlier step of a pipeline has scored it.
    source: Matrix

    def __init__(
        self,
        method: MethodCommand,
        options: Mapping[str, Any],
        earlier: base.Steps = (),
        name: str | None = None,
    ) -> None:
        """In a pipeline, `earlier` are the steps before the model, and `name` is the model's."""
        super().__init__()
        self._earlier, self._name = list(earlier), name
        # A flag that this command lacks counts as one that was left out.
        options = defaultdict(lambda: None, options)
        if options["scheduler"] and options["cluster"]:
            raise InputError("Give either --scheduler or --cluster, not both.")
        if (options["flavor"] or options["batch"]) and options["highly_variable"] is None:
            raise InputError("--flavor and --batch have no effect without --highly-variable.")
        self._method, self._options = method, options
        self._storage, self._output = options["storage_options"], options["output"]
        self._check_paths()
        self.enter_context(flags.configured(options))
        #: The rows' results, if the fit's last pass found them.
        self._rows: dict[str, Any] = {}
        if after := self._options["after"]:
            self._follow(after)

    def _follow(self, path: str) -> None:
        """Make the model the next step of a saved model or pipeline (--after)."""
        preparing = (flags.JOIN, flags.FEATURE_NAMES, *flags.SCALING, *flags.STEPS)
        if flags.given(preparing, self._options):
            raise InputError("With --after, INPUT is joined and prepared as that model's was.")
        steps = steps_of(md.load(path, storage_options=self._storage))
        self._earlier = [(name or type(model).__name__.lower(), model) for name, model in steps]
        self._name = self._method.estimator.lower()
        if self._name in dict(self._earlier):
            self._name += f"-{len(steps) + 1}"

    def estimator(self) -> Any:
        """Return the unfitted estimator that the flags describe."""
        options, method = self._options, self._method
        parameters = flags.given((method.size, *method.parameters), options)
        if options["W"] or options["H"]:
            parameters.setdefault("init", "custom")
        if "labels" in method.rows and parameters.get("init", "random") not in _NAMED_STARTS:
            try:
                parameters["init"] = self._rows_in(parameters["init"])
            except InputError as error:
                raise InputError(f"--init is k-means++, random or a file. {error}") from error
        if folder := parameters.get("checkpoint"):
            parameters["checkpoint"] = md.CheckpointFolder(folder, storage_options=self._storage)
        return getattr(md, method.estimator)(**parameters)

    def open(self, fitted: Any = None, *, fits: bool = True, rows: Axes | None = None) -> Matrix:
        """Open the input, check the outputs against it, and start the cluster if there is one.

        Return the input as the model takes it, after any earlier steps. `fitted` is the model, if
        it was loaded. If the command `fits`, it leaves out the rows that saved models left out.
        `rows` are those of a saved result, which the input must have.
        """
        first = self._earlier[0][1] if self._earlier else fitted
        recipe = None if first is None else first._recipe
        options = self._options
        if options["max_share"] and recipe and recipe.raw.keep is not None:
            raise InputError("The model reads too few columns for --max-share. Give a --mask.")
        cluster = options["cluster"]
        if options["scheduler"]:
            cluster = {"kind": "scheduler", "address": options["scheduler"]}
        # --dropna reads the whole input, so it waits until the cluster is there to do that.
        postponed = cluster and options["dropna"]
        matrix = self._open(recipe, dropna=None if postponed else options["dropna"])
        if self._output:
            check_apart(Location.of(self._output, self._storage), matrix._origin.locations)
        results = base.result_names(self._method.rows, options)
        for path in options["exports"] or ():
            exports.plan(path, matrix, results, overwrite=options["overwrite"])
        if path := options["export_components"]:
            exports.plan(path, matrix, ["components"], overwrite=options["overwrite"])
        if cluster:
            client = self.enter_context(md.start_cluster(cluster))
            if self._output and not options["model_only"]:
                check_shared_output(client, Location.of(self._output, self._storage))
        matrix = self._open(recipe, dropna=options["dropna"]) if postponed else matrix
        matrix = matrix if rows is None else _with_rows(matrix, rows)
        saved = [*(model for _, model in self._earlier), fitted] if fits else []
        histories = [model._recipe.history for model in saved if model is not None]
        matrix, choice = self._chosen_rows(matrix, histories)
        self.source = self._preprocessed(matrix)
        last = base.transform_through(self._earlier, self.source, fitted)
        history = replace(last._recipe.history, **choice)
        return last if history == last._recipe.history else revised(last, history=history)

    def _chosen_rows(
        self, matrix: Matrix, histories: Sequence[History]
    ) -> tuple[Matrix, dict[str, Any]]:
        """Filter the rows as the flags say, or else as saved models did.

        Also return the fields of `History` that record the filter.
        """
        options = self._options
        filtered = [past for past in histories if past.rows_before or past.min_nonzero is not None]
        before = filtered[-1] if filtered else History()
        least = before.min_nonzero if options["min_nonzero"] is None else options["min_nonzero"]
        chosen_anew = options["mask"] or options["max_share"]
        if options["after"] and not chosen_anew and least == before.min_nonzero:
            matrix = self._with_saved_rows(matrix, before)
        if options["max_share"]:
            matrix = _with_share_at_most(matrix, *options["max_share"])
        rows_before = None if matrix._samples.keep is None else matrix._samples.size
        if least:
            # Count in the raw rows: preprocessing may drop columns, or make zeros nonzero.
            counted = revised(matrix, steps=()).row_stats()
            matrix = matrix[counted["nonzero"].to_numpy() >= least]
        return matrix, {"rows_before": rows_before, "min_nonzero": least}

    def _with_saved_rows(self, matrix: Matrix, before: History) -> Matrix:
        """Leave out the rows that the model of --after did, if INPUT is what it was fitted to."""
        saved, own = read_result(self._options["after"], self._storage), matrix._samples
        theirs = saved.samples
        # `min_nonzero` alone is simply applied again.
        masked = before.rows_before or before.min_nonzero is None
        if masked and theirs and theirs.keep is not None and theirs.shape == own.shape:
            same = saved.origin and saved.origin.description == matrix._origin.description
            old, new = (replace(axes, keep=None).names for axes in (theirs, own))
            if same or (old is not None and new is not None and np.array_equal(old, new)):
                return _with_rows(matrix, replace(theirs, coordinates={}))
        if before.rows_before == own.size and not self._options["dropna"]:
            raise InputError(
                f"The model of --after left out some of its {own.size:,} rows, and INPUT has as "
                "many. Choose them again with --mask or --dropna, or keep all with --min-nonzero 0."
            )
        return matrix

    def _preprocessed(self, matrix: Matrix) -> Matrix:
        steps = flags.given(flags.STEPS, self._options)
        if "tfidf" in steps:
            matrix = matrix.tfidf()
        if "highly_variable" in steps:
            if flags.given(flags.FILTERS, self._options) and not matrix._recipe.steps:
                # Choose by a step, so that the model reads all the columns that a filter counts.
                matrix = with_steps(matrix, ChooseColumns(np.arange(matrix.shape[1])))
            usual = "pearson_residuals" if "pearson_residuals" in steps else "seurat"
            flavor = steps.get("flavor", usual)
            matrix = matrix.highly_variable(steps["highly_variable"], flavor, steps.get("batch"))
        if "pearson_residuals" in steps:
            matrix = matrix.pearson_residuals()
        if steps.keys() & {"standardize", "max_value", "keep_zeros"}:
            matrix = matrix.standardize(steps.get("max_value"), "keep_zeros" not in steps)
        return matrix

    def fit(self, model: Any, matrix: Matrix) -> None:
        """Fit. With --max-passes, the last pass also finds the rows' results, to save a read."""
        options, parameters = self._options, self.fit_parameters(matrix)
        writes = options["exports"] or not options["model_only"]
        if options["max_passes"] and writes and not (options["distances"] or options["shares"]):
            self._rows = self.enter_context(base.fit_with_results(model, matrix, **parameters))
        else:
            model.fit(matrix, **parameters)

    def fit_parameters(self, matrix: Matrix) -> dict[str, Any]:
        parameters = flags.given(self._method.fit_parameters, self._options)
        parameters.update(self.located(_PER_ROW))
        if "H" in parameters:
            parameters["H"] = self._rows_in(parameters["H"])
        if weights := parameters.get("feature_weight"):
            values = column_values(weights, matrix, "--feature-weight", self._storage)
            parameters["feature_weight"] = values
        return parameters

    def rescaling(self, matrix: Matrix) -> tuple[int | str, Array] | None:
        """Return the component and the curve of --blood or --rescale, if either was given."""
        blood, given = self._options["blood"], self._options["rescale"]
        if blood and given:
            raise InputError("Give either --blood or --rescale, not both.")
        if blood:
            return "closest", matrix.sampled_blood(blood)
        return given and (given[0], column_values(given[1], matrix, "--rescale", self._storage))

    def rescaled(self, model: Any, rescaling: tuple[int | str, Array] | None) -> Any:
        if rescaling is None:
            return model
        scaled, self._rows = model.rescale(*rescaling), {}
        for index in np.flatnonzero(np.isfinite(scaled.misfits_)):
            misfit = scaled.misfits_[index]
            say(f"Scaled component {index} to the curve: it is {misfit:.1%} off the samples")
        return scaled

    def save(self, model: Any, matrix: Matrix) -> None:
        options, overwrite = self._options, self._options["overwrite"]
        model_only, rows = options["model_only"], self._rows
        if not rows and (options["exports"] or (self._output and not model_only)):
            asked = self.located(["entry_weight"]) | flags.given(_ADDED, options)
            rows = base.checked_results(model, matrix, asked)
        if self._output:
            steps = [*self._earlier, (self._name, model)]
            source = None if model_only else self.source
            writing = {"overwrite": overwrite, "storage_options": self._storage}
            base.save_steps(steps, self._output, source, rows, **writing)
            say_written(self._output)
        components = tracing.components_of(model)
        wanted = [(rows, self.source, path) for path in options["exports"] or ()]
        if (path := options["export_components"]) and components.vectors is not None:
            wanted.append(({"components": components.vectors.T}, matrix, path))
        for export in wanted:
            with showing(self._method.estimator, "writing the results"):
                files = tracing.export_results(model, *export, matrix, overwrite=overwrite)
            for file in files:
                say(f"Wrote {file}")

    def _check_paths(self) -> None:
        """Make the checks that need no open input."""
        options = self._options
        if self._output and self._output.lower().endswith(tuple(exports.WRITERS)):
            shown = Location.of(self._output)
            raise InputError(f"-o writes a zarr store. For {shown}, use --export.")
        if options["export_components"] and self._method.estimator == "KernelECA":
            raise InputError("KernelECA's axes lie in the kernel's space: it has none to export.")
        curve = options["rescale"][1] if options["rescale"] else None
        inputs = options["input"] if isinstance(options["input"], tuple) else [options["input"]]
        read = [Location.of(path) for path in (*inputs, *map(options.get, _INPUTS), curve) if path]
        paths = [self._output, options["checkpoint"], options["export_components"]]
        written = [Location.of(path) for path in (*paths, *(options["exports"] or ())) if path]
        for location in written:
            check_apart(location, read)
        for outer, inner in permutations(written, 2):
            if outer.contains(inner):
                raise InputError(f"{outer} and {inner} overlap. Give each a place of its own.")
        if (path := options["export_components"]) and Location.of(path).local:
            check_file(Location.of(path).path, overwrite=options["overwrite"])
        if self._output:
            output = Location.of(self._output, self._storage)
            check_group(output, "result", overwrite=options["overwrite"])

    def _open(self, recipe: Recipe | None, dropna: str | None) -> Matrix:
        options = self._options
        chosen = flags.given(flags.OPENING, {**options, "dropna": dropna})
        if recipe is None:
            return md.open_matrix(options["input"], **chosen)
        chosen["missing"] = options["absent"]
        return open_like(options["input"], recipe, owner=self._method.estimator, **chosen)

    def located(self, names: Iterable[str]) -> dict[str, Location]:
        """Return the files that were given for these options, with their storage options."""
        paths = {name: self._options[name] for name in names}
        return {name: Location.of(path, self._storage) for name, path in paths.items() if path}

    def _rows_in(self, path: str) -> Array:
        return np.atleast_2d(load_array(path, self._storage))


def _with_share_at_most(matrix: Matrix, annotation: str, prefix: str, most: float) -> Matrix:
    """Leave out the rows that have too much of their raw total in some columns (--max-share)."""
    raw = revised(matrix, steps=())
    table = raw.feature_annotations.assign(feature=lambda table: table.index)
    if annotation not in table or not 0 <= most <= 1:
        raise InputError(f"--max-share takes one of {listed(table, 30)}, a prefix, and 0 to 1.")
    chosen = table[annotation].astype("string").str.startswith(prefix, na=False).to_numpy(bool)
    if not chosen.any():
        raise InputError(f"No column's {annotation} starts with {prefix!r}. Letter case counts.")
    return matrix[(raw[:, chosen].row_stats()["sum"] <= most * raw.row_stats()["sum"]).to_numpy()]


def _with_rows(matrix: Matrix, saved: Axes) -> Matrix:
    """Leave out the rows that a saved result left out, or refuse a result of other rows."""
    own = matrix._samples
    if saved.shape != own.shape:
        sizes = f"{shape_text(saved.shape)} rows, but INPUT has {shape_text(own.shape)}"
        raise InputError(f"The result is of {sizes}. Label or score INPUT with mvca-dask apply.")
    check_aligned(own, saved, "The result", strict=True)
    masks = [np.asarray(axes.keep) for axes in (own, saved) if axes.keep is not None]
    return revised(matrix, replace(own, keep=np.all(masks, axis=0))) if masks else matrix
