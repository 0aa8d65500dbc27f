"""The steps of a command that computes: check the outputs, open the input, run, and save."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import permutations
from typing import Any

import dask
import numpy as np

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.methods import MethodCommand
from mvca_dask._cli.summary import say
from mvca_dask._cluster.checks import check_shared_output
from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.settings import memory_budget
from mvca_dask._engine.progress import showing
from mvca_dask._engine.remembering import Remembered
from mvca_dask._engine.sharing import run_job
from mvca_dask._matrix.aligned import column_values, load_array
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import open_like
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._sources.location import Location
from mvca_dask._storage import exports
from mvca_dask._storage.results import check_output, write_result
from mvca_dask._storage.staging import check_apart

_NAMED_STARTS = ("k-means++", "random")
#: The options whose files go with the input's rows, and which the estimator opens itself.
_PER_ROW = ("sample_weight", "entry_weight", "W")
#: The options that may name a file that is read.
_INPUTS = (
    *("input", "model", "mask", "feature_scale", "cluster", "init", "feature_weight", "H"),
    *_PER_ROW,
)


@contextmanager
def configured(options: Mapping[str, Any]) -> Iterator[None]:
    """Apply the flags that are Dask's configuration."""
    chosen = flags.given((flags.MEMORY, flags.PROGRESS), options)
    with dask.config.set({f"mvca.{name}": value for name, value in chosen.items()}):
        memory_budget()
        yield


class Job(ExitStack):
    """One command's work. Its input and outputs are checked before a cluster is waited for."""

    def __init__(self, method: MethodCommand, options: Mapping[str, Any]) -> None:
        super().__init__()
        if options["scheduler"] and options["cluster"]:
            raise InputError("Give either --scheduler or --cluster, not both.")
        self._method = method
        self._options = options
        self._storage = options["storage_options"]
        self._output = options["output"]
        self._writing = {"overwrite": options["overwrite"], "storage_options": self._storage}
        self._check_paths()
        self.enter_context(configured(options))
        self._remembered = self.enter_context(Remembered())

    def estimator(self) -> Any:
        options, method = self._options, self._method
        parameters = flags.given((method.size, *method.parameters), options)
        if options.get("W") or options.get("H"):
            parameters.setdefault("init", "custom")
        if "labels" in method.rows and parameters.get("init", "random") not in _NAMED_STARTS:
            try:
                parameters["init"] = self._rows_in(parameters["init"])
            except InputError as error:
                raise InputError(f"--init is k-means++, random or a file. {error}") from error
        if folder := parameters.get("checkpoint"):
            parameters["checkpoint"] = md.CheckpointFolder(folder, storage_options=self._storage)
        return getattr(md, method.estimator)(**parameters)

    def open(self, recipe: Recipe | None = None) -> Matrix:
        """Open the input, check the outputs against it, and start the cluster if there is one."""
        options = self._options
        cluster = options["cluster"]
        if options["scheduler"]:
            cluster = {"kind": "scheduler", "address": options["scheduler"]}
        # Finding the missing values is a pass, which is the cluster's work.
        postponed = cluster and options["dropna"]
        matrix = self._open(recipe, {**options, "dropna": None} if postponed else options)
        self._check_outputs(matrix)
        if cluster:
            client = self.enter_context(md.start_cluster(cluster))
            if self._output and not options.get("model_only"):
                check_shared_output(client, Location.of(self._output, self._storage))
        return self._open(recipe, options) if postponed else matrix

    def fit(self, model: Any, matrix: Matrix) -> None:
        """Fit. A last pass that is known in advance also finds the rows' results."""
        # Here, so that `convert` loads no scikit-learn.
        from mvca_dask._estimators.base import conclude, job_of

        options, parameters = self._options, self.fit_parameters(matrix)
        if options.get("max_passes") and (options["exports"] or not options["model_only"]):
            parameters["remembered"] = self._remembered
        conclude(model, matrix, run_job(job_of(model, matrix, **parameters)))

    def fit_parameters(self, matrix: Matrix) -> dict[str, Any]:
        parameters = flags.given(self._method.fit_parameters, self._options)
        parameters.update(self._located(_PER_ROW))
        if "H" in parameters:
            parameters["H"] = self._rows_in(parameters["H"])
        if weights := parameters.get("feature_weight"):
            values = column_values(weights, matrix, "--feature-weight", self._storage)
            parameters["feature_weight"] = values
        return parameters

    def rescaling(self, matrix: Matrix) -> tuple[int, Array] | None:
        if not self._options.get("rescale"):
            return None
        component, path = self._options["rescale"]
        return component, column_values(path, matrix, "--rescale", self._storage)

    def save(self, model: Any, matrix: Matrix) -> None:
        from mvca_dask._estimators.base import result_of, results_of

        options, overwrite = self._options, self._options["overwrite"]
        model_only, rows = options.get("model_only"), self._remembered.rows
        if not rows and (options["exports"] or (self._output and not model_only)):
            rows = results_of(model, matrix, **self._located(["entry_weight"]))
        if self._output:
            result = result_of(model, {} if model_only else rows)
            source = None if model_only else matrix
            write_result(result, self._output, matrix=source, **self._writing)
            say(f"Wrote {Location.of(self._output)}")
        for path in options["exports"] or ():
            with showing(self._method.estimator, "writing the results"):
                files = exports.export_rows(rows, matrix, path, overwrite=overwrite)
            for file in files:
                say(f"Wrote {file}")
        if path := options["export_components"]:
            vectors = getattr(model, "components_", None)
            vectors = model.cluster_centers_ if vectors is None else vectors
            for file in exports.export_components(vectors, matrix, path, overwrite=overwrite):
                say(f"Wrote {file}")

    def _check_paths(self) -> None:
        options = self._options
        if self._output and exports.is_export(self._output):
            raise InputError(
                f"-o writes a zarr store. For {Location.of(self._output)}, use --export."
            )
        if options["export_components"] and self._method.estimator == "KernelECA":
            raise InputError("KernelECA's axes lie in the kernel's space: it has none to export.")
        curve = options["rescale"][1] if options.get("rescale") else None
        read = [Location.of(path) for path in (*map(options.get, _INPUTS), curve) if path]
        paths = [self._output, options.get("checkpoint"), options["export_components"]]
        written = [Location.of(path) for path in (*paths, *(options["exports"] or ())) if path]
        for location in written:
            check_apart(location, read)
        for outer, inner in permutations(written, 2):
            if outer.contains(inner):
                raise InputError(f"{outer} and {inner} overlap. Give each a place of its own.")
        if self._output:
            check_output(self._output, **self._writing)

    def _check_outputs(self, matrix: Matrix) -> None:
        overwrite = self._options["overwrite"]
        if self._output:
            check_output(self._output, matrix=matrix, **self._writing)
        for path in self._options["exports"] or ():
            exports.check_export(path, matrix, overwrite=overwrite, names=self._method.rows)
        if path := self._options["export_components"]:
            exports.check_export(path, matrix, overwrite=overwrite, components=True)

    def _open(self, recipe: Recipe | None, options: Mapping[str, Any]) -> Matrix:
        chosen = flags.given(flags.OPENING, options)
        if recipe is None:
            return md.open_matrix(options["input"], **chosen)
        return open_like(options["input"], recipe, owner=self._method.estimator, **chosen)

    def _located(self, names: Iterable[str]) -> dict[str, Location]:
        """Return the files that were given for these options, each with the keys that open it."""
        paths = {name: self._options.get(name) for name in names}
        return {name: Location.of(path, self._storage) for name, path in paths.items() if path}

    def _rows_in(self, path: str) -> Array:
        return np.atleast_2d(load_array(path, self._storage))
