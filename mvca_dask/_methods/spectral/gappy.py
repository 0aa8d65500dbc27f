"""PCA of rows with gaps, by probabilistic PCA (Tipping and Bishop 1999).

A row is a mean, plus k standard normal factors times their loadings, plus noise of one variance.
EM fits that to the known entries, in a pass for each iteration. The noise shrinks a row's factors
by how little its entries say of them, where least squares would blow them up. Each gap is then
filled with its expected value, and the axes are the principal ones of the filled rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mvca_dask._core.block import Array, Block, State, view_rows
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Accumulator, Context, Merging, Needs, Reduction, Solver
from mvca_dask._core.process import on_worker
from mvca_dask._kernels.columns import column_moments
from mvca_dask._kernels.tiles import SCRATCH_BYTES, dense, tile_rows, tiles
from mvca_dask._methods.linear import randomized_svd
from mvca_dask._methods.spectral import Columns, Problem, Solution, graded, signed, with_weightless
from mvca_dask._solvers import fitting
from mvca_dask._solvers.lanczos import KrylovBasis
from mvca_dask._solvers.method import Method, Schedule, Stopping, Tolerances, Totals
from mvca_dask._solvers.sampling import draw

#: The most rows in the sample on which EM converges first, and the default `max_iter` and `tol`.
SAMPLE_SIZE = 2**14
MAX_ITER = 1000
DEFAULT_TOLS = Tolerances(whole=1e-9, sample=1e-7, passes=1e-8)
#: The least noise, as a share of a column's variance. It keeps the k×k systems solvable.
RIDGE = 1e-10
#: In a row's scores a known entry weighs 1, and a filled one 1 + FILL_WEIGHT·(k/d)². With equal
#: weights, many axes carry the known entries' noise into the reconstruction of the gaps: on
#: simulated rank 2 under strong noise, 8 axes of 20 did worse than the columns' means. Few axes
#: carry little, and extra weight would only shrink their variances.
FILL_WEIGHT = 10.0
#: The search for the axes of the filled rows stops at this relative gain in variance, or after
#: this many passes. It begins from the loadings, so only axes weaker than the noise move far.
AXES_TOL = 1e-6
MOST_AXES_PASSES = 12
#: The most free parameters in the loadings, as a share of the known entries. On 15 simulated rows,
#: 0.5 filled the gaps worse than the means did.
MOST_PARAMETER_SHARE = 0.3
#: A column whose standard deviation is over this many times the median may have more noise too.
#: A trial on this many rows decides whether to scale such columns down.
UNEVEN = 3
TRIAL_ROWS = 1000


@dataclass(frozen=True)
class Units:
    """The units in which the model works: (x − origin)/spreads."""

    origin: Array
    spreads: Array
    #: (d,) bool: the columns whose weight is not zero. The others say nothing about the noise.
    counted: Array

    def tiles(self, block: Block, k: int) -> Iterator[tuple[slice, Array, Array]]:
        """Yield each tile's slice, its rows in these units with 0 for NaN, and a 0/1 known mask."""
        row_bytes = 8 * (2 * len(self.origin) + 3 * k**2)
        for place in tiles(len(block), tile_rows(row_bytes, 4)):
            values = (dense(view_rows(block.rows, place)) - self.origin) / self.spreads
            gaps = np.isnan(values)
            values[gaps] = 0
            yield place, values, 1.0 - gaps

    def least_squares(self, axes: Array, block: Block) -> Array:
        """Return the scores that fit the known entries best, as models of release 0.1.0 do."""
        scores, ridge = np.empty((len(block), len(axes))), RIDGE * np.vecdot(axes, axes) + 1e-300
        for place, values, known in self.tiles(block, len(axes)):
            scores[place] = _factors(axes, _grams(axes, known, ridge), values)
        return scores


@dataclass(frozen=True)
class Filling:
    """A fitted model, applied to rows with gaps."""

    units: Units
    #: Its (k, d) loadings, and the (d,) deviations of its noise, in those units.
    loadings: Array
    noise: Array

    def filled(self, block: Block) -> Iterator[tuple[slice, Array, Array]]:
        """Like `Units.tiles`, but with each gap's expected value in place of 0."""
        whitened = self.loadings / self.noise
        for place, values, known in self.units.tiles(block, len(whitened)):
            factors = _factors(whitened, _grams(whitened, known, 1.0), values / self.noise)
            yield place, values + factors @ self.loadings * (1 - known), known

    def scores(self, axes: Array, duals: Array, block: Block) -> Array:
        """Return x̂ @ duals, (n, k), where x̂ fits each filled row by (k, d) orthonormal axes."""
        scores, share = np.empty((len(block), len(axes))), len(axes) / self.units.counted.sum()
        for place, values, known in self.filled(block):
            for part in tiles(len(values), tile_rows(24 * len(axes) ** 2, 4)):
                weights = 1 + FILL_WEIGHT * share**2 * (1 - known[part])
                grams = _grams(axes, weights, 0.0)
                scores[place][part] = _factors(axes, grams, values[part] * weights)
        return np.asarray(scores @ (axes @ duals))


@dataclass(frozen=True)
class Gappy(Method):
    """EM for probabilistic PCA.

    The model holds the loadings `axes`, (k, d), the mean `shift`, (d,), and the logarithm of the
    noise's variance, `log_noise`, all in `units`.

    The objective is the geometric mean of the known entries' variances under the model, up to a
    factor. It falls as the likelihood rises, and is positive, so that `tol` can be relative.
    """

    n_factors: int
    units: Units
    centred: bool
    #: The columns' mean square, in those units.
    variance: float
    #: The free parameters in the loadings, as a share of the known entries.
    parameter_share: float

    @classmethod
    def of(
        cls, k: int, columns: Columns, known_share: float, units: Units, centred: bool
    ) -> "Gappy":
        d = int(units.counted.sum())
        # Many loadings can fit the known entries of few rows exactly, which would leave no noise
        # and so no shrinkage. So the factors are limited, and the noise is estimated with one
        # degree of freedom less for each parameter. More than d − 1 factors would add nothing.
        counts = np.arange(1, min(k, max(d - 1, 1)) + 1)
        shares = counts * (d - (counts - 1) / 2) / (columns.n_effective * d * known_share)
        n_factors = max(int(np.sum(shares <= MOST_PARAMETER_SHARE)), 1)
        share = min(shares[n_factors - 1], MOST_PARAMETER_SHARE)
        squares = (columns.variance + (columns.mean - units.origin) ** 2) / units.spreads**2
        return cls(n_factors, units, centred, float(squares[units.counted].mean()) or 1.0, share)

    def starts(self, sample: Block, rng: np.random.Generator, schedule: Schedule) -> list[State]:
        """Return one start: the PCA of the rows with the means in their gaps."""
        k, n_columns, d = self.n_factors, len(self.units.origin), self.units.counted.sum()
        rows = partial(self.units.tiles, sample, k)

        def times(vectors: Array) -> Array:
            return np.vstack([tile @ vectors for _, tile, _ in rows()])

        def transpose_times(scores: Array) -> Array:
            return np.asarray(sum(tile.T @ scores[place] for place, tile, _ in rows()))

        start = rng.standard_normal((n_columns, min(2 * k + 10, n_columns)))
        scores, axes = randomized_svd(times, transpose_times, sample.counts, times(start), n_iter=5)
        deviations = np.sqrt(np.average(scores[:, :k] ** 2, axis=0, weights=sample.counts))
        noise = (self.variance * d - deviations @ deviations) / max(d - k, 1)
        return [self._model((axes[:, :k] * deviations).T, np.zeros(n_columns), noise)]

    def accumulator(self, model: State, costs: list[Array] | None = None) -> Accumulator:
        assert costs is None, "This method's schedule collects no worst rows."
        return Merging(partial(self._block_totals, model), Totals.absorb)

    def _block_totals(self, model: State, block: Block) -> Totals:
        """The E step. The objective here is −2 times the log-likelihood, less a constant."""
        k, axes, noise = self.n_factors, model["axes"], self._noise(model)
        size, n_columns = k + 1, axes.shape[1]
        grams, targets = np.zeros((n_columns, size * size)), np.zeros((n_columns, size))
        moments, deviance, error, n_known = np.zeros((size, size)), 0.0, 0.0, 0.0
        for place, values, known in self.units.tiles(block, k):
            counts, centred = block.counts[place], values - model["shift"] * known
            # Given a row's known entries, its factors have this precision, covariance and mean.
            precisions = _grams(axes, known, noise) / noise
            covariances = np.linalg.inv(precisions)
            factors = _factors(axes / noise, precisions, centred)
            terms = np.column_stack([factors, np.full(len(factors), float(self.centred))])
            products = terms[:, :, None] * terms[:, None]
            products[:, :k, :k] += covariances
            products *= counts[:, None, None]
            grams += known.T @ products.reshape(len(terms), -1)
            targets += values.T @ (terms * counts[:, None])
            moments += products.sum(axis=0)
            squares = np.square(centred - factors @ axes * known).sum(axis=1)
            error += counts @ (squares + noise * (k - np.trace(covariances, axis1=1, axis2=2)))
            distances = squares / noise + np.vecdot(factors, factors)
            deviance += counts @ (distances + np.linalg.slogdet(precisions)[1])
            n_known += counts @ (known @ self.units.counted)
        sums = {"grams": grams, "targets": targets, "moments": moments}
        sums |= {"error": np.array(error), "n_known": np.array(n_known)}
        return Totals(float(deviance), sums)

    def evaluate(self, model: State, phase: str, n_worst: int = 0) -> Solver[Totals]:
        totals = yield from super().evaluate(model, phase, n_worst)
        exponent = min(totals.objective / self._degrees_of_freedom(totals) - 1, 300)
        return replace(totals, objective=self._noise(model) * float(np.exp(exponent)))

    def update(self, model: State, totals: Totals) -> State:
        """The M step: regress each column's known entries on the factors and a constant."""
        k, moments = self.n_factors, totals.sums["moments"]
        grams = totals.sums["grams"].reshape(-1, k + 1, k + 1)
        old = np.column_stack([model["axes"].T, model["shift"]])
        # The ridge pulls towards the old values, so a column with no known entry here keeps them.
        ridge = RIDGE * moments.diagonal() + 1e-300
        pulled = totals.sums["targets"] + ridge * old
        solved = np.linalg.solve(grams + np.diag(ridge), pulled[..., None])[..., 0]
        # Moving the factors' own mean and covariance into the model takes EM far fewer iterations
        # (Liu, Rubin and Wu's parameter expansion).
        axes, centre = solved[:, :k].T, moments[:k, k] / totals.weight
        root = np.linalg.cholesky(moments[:k, :k] / totals.weight - np.outer(centre, centre))
        noise = totals.sums["error"] / self._degrees_of_freedom(totals)
        return self._model(root.T @ axes, solved[:, k] + centre @ axes, noise)

    def extrapolate(self, model: State, before: State, momentum: float) -> State | None:
        return {name: now + momentum * (now - before.get(name, now)) for name, now in model.items()}

    def shrunk(self, model: State, totals: Totals, columns: Columns) -> State:
        """Solve each column once more, with the spread of all the columns' loadings as a prior.

        That barely moves a column with many known entries, and shrinks one with few.
        """
        k, axes, noise = self.n_factors, model["axes"], self._noise(model)
        prior = np.diag(np.full(k + 1, self.variance))
        prior[:k, :k] = axes @ axes.T / self.units.counted.sum()
        # With a column's Gram matrix G, its targets t, the noise σ² and the prior P, the posterior
        # mean is (G + σ²P⁻¹)⁻¹t = P(GP + σ²I)⁻¹t. The second form allows a singular P.
        grams = totals.sums["grams"].reshape(-1, k + 1, k + 1) @ prior
        grams += noise * totals.weight / columns.n_effective * np.eye(k + 1)
        solved = np.linalg.solve(grams, totals.sums["targets"][..., None])[..., 0] @ prior
        return self._model(solved[:, :k].T, solved[:, k], noise)

    def solution(
        self, model: State, k: int, columns: Columns, problem: Problem, rng: np.random.Generator
    ) -> Solver[Solution]:
        """Return the axes of the filled rows in the problem's units, and what fills the gaps."""
        spreads, scales = problem.spreads(columns), problem.scales(columns)
        origin = self.units.origin + self.units.spreads * model["shift"]
        units = replace(self.units, origin=origin, spreads=spreads)
        ratios = self.units.spreads / spreads
        loadings = model["axes"] * ratios
        filling = Filling(units, loadings, np.sqrt(self._noise(model)) * ratios)
        # Block Lanczos from the loadings and some random vectors, restarted after every pass.
        width = min(k + 10, len(spreads))
        lanczos, held = KrylovBasis(3 * width, len(spreads)), 0.0
        others = rng.standard_normal((width - len(loadings), len(spreads)))
        lanczos.add(np.vstack([loadings, others]), rng)
        for _ in range(MOST_AXES_PASSES):
            multiplying = partial(_images, filling, lanczos.waiting.copy())
            lanczos.extend((yield Reduction(multiplying, phase="finding axes")).copy(), rng)
            values, ritz = graded(lanczos.projected)
            lanczos.restart(ritz[:width])
            before, held = held, values[:k].sum()
            if held - before <= AXES_TOL * held or not len(lanczos.waiting):
                break
        basis = lanczos.rows[:k].copy()
        residuals = np.linalg.norm(lanczos.relation[width:, :k], axis=0) / (values[0] or 1)
        # Turn the axes so that the scores, as `transform` gives them, are uncorrelated.
        sums = yield Reduction(partial(_score_sums, filling, basis), phase="scoring")
        values, turn = graded(sums[: k * k].reshape(k, k) / columns.weight)
        axes = signed(turn @ basis, None)
        if (weightless := problem.weightless(columns)).any():
            images = yield Reduction(partial(_images, filling, axes), phase="weightless columns")
            axes = with_weightless(axes, images, weightless)
        variance = values @ axes**2 + sums[k * k :] / columns.weight
        columns = replace(columns, mean=units.origin / spreads, variance=variance)
        residuals = np.abs(turn) @ residuals
        solution = Solution("em", columns, values, np.zeros(k), np.arange(k), axes, residuals, k)
        fitted = {"fill_loadings": loadings, "fill_noise": filling.noise}
        return replace(solution, filling=fitted | {"mean": units.origin, "scale": scales})

    def _model(self, axes: Array, shift: Array, noise: float) -> State:
        noise = max(noise, RIDGE * self.variance)
        return {"axes": axes, "shift": shift, "log_noise": np.array(np.log(noise))}

    def _noise(self, model: State) -> float:
        # A checkpoint of release 0.1.0 has none.
        noise = np.exp(model["log_noise"]) if "log_noise" in model else self.variance / 100
        return float(max(noise, RIDGE * self.variance))

    def _degrees_of_freedom(self, totals: Totals) -> float:
        return float(totals.sums["n_known"] * (1 - self.parameter_share))


def fit_needs(k: int, n_columns: int) -> Needs:
    summary = 8 * n_columns * max((k + 2) ** 2, k + 10)
    return Needs(
        task=SCRATCH_BYTES + 3 * summary + 160 * n_columns,
        summary=summary,
        row=16 * k,
        driver=4 * summary,
        advice=f"missing='ignore' holds a {k}×{k} matrix for each column; try fewer components.",
    )


def solve(
    problem: Problem, counted: Array, k: int, schedule: Schedule, seed: int, context: Context
) -> Solver[Solution]:
    moments = yield Reduction(column_moments, phase="column means")
    if not moments.known.all():
        raise InputError(
            f"Column {moments.known.argmin()} has no value in any row that counts. Leave it out "
            "with a mask."
        )
    columns, known_share = Columns.of(moments), moments.known[counted].mean() / moments.weight
    units = Units(columns.mean * problem.centred, problem.spreads(columns), counted)
    method = Gappy.of(k, columns, known_share, units, problem.centred)
    # The model has the same noise in every column. That is wrong for columns in different units,
    # and the factors would then fill a large column wildly to fit the noise of the next largest.
    deviations = np.sqrt(columns.variance) / units.spreads * counted
    usual = np.quantile(deviations[deviations > 0], 0.5, method="lower") if deviations.any() else 1
    if not problem.scaled and deviations.max() > UNEVEN * usual:
        units = replace(units, spreads=units.spreads * np.maximum(deviations, usual))
        scaled_down = Gappy.of(k, columns, known_share, units, problem.centred)
        method = yield from _likeliest([method, scaled_down], context, k, schedule)
    run = yield from fitting.fit(context, method, schedule, np.random.default_rng(seed))
    if "log_noise" not in run.model:
        # Release 0.1.0 fitted by least squares, so even its finished checkpoint is only a start.
        run = yield from fitting.loop_of(context, method, schedule).converge(run.model)
    model, rng = method.shrunk(run.model, run.totals, columns), np.random.default_rng(seed)
    solution = yield from method.solution(model, k, columns, problem, rng)
    shortfall = "" if run.converged or schedule.tol == 0 else "iterations"
    return replace(solution, shortfall=shortfall, n_steps=len(run.history))


def _likeliest(methods: list[Gappy], context: Context, k: int, schedule: Schedule) -> Solver[Gappy]:
    """Return the method in whose units a sample of the rows is most likely."""
    # A fixed seed, so that a fit that resumes makes the same choice.
    rng = np.random.default_rng(0)
    size = min(schedule.sample_size, max(TRIAL_ROWS, 10 * k))
    sample = (yield from draw(context, size, rng)).block
    return methods[on_worker(_likeliest_on, sample, methods, schedule, rng)]


def _likeliest_on(
    sample: Block, methods: list[Gappy], schedule: Schedule, rng: np.random.Generator
) -> int:
    objectives = []
    for method in methods:
        (start,) = method.starts(sample, rng, schedule)
        run = fitting.converge_on(sample, method, Stopping(1e-3, 30), start)
        # Scaling a column changes its density, so compare the likelihoods in the data's units.
        spreads = method.units.spreads[method.units.counted]
        objectives.append(np.log(run.totals.objective) + 2 * np.log(spreads).mean())
    return int(np.argmin(objectives))


def _grams(axes: Array, weights: Array, ridge: Array | float) -> Array:
    """Return the axes' inner products under each row's weights, plus a ridge, (n, k, k)."""
    k = len(axes)
    pairs = (axes[:, None] * axes).reshape(k * k, -1)
    return np.asarray((weights @ pairs.T).reshape(-1, k, k) + ridge * np.eye(k))


def _factors(axes: Array, grams: Array, values: Array) -> Array:
    return np.asarray(np.linalg.solve(grams, (values @ axes.T)[..., None])[..., 0])


def _images(filling: Filling, basis: Array, block: Block) -> Array:
    """Return the basis times the scatter of the filled rows."""
    rows = filling.filled(block)
    return np.asarray(sum(basis @ x.T * block.counts[at] @ x for at, x, _ in rows))


def _score_sums(filling: Filling, axes: Array, block: Block) -> Array:
    """Return the scatter of the scores, flattened, and each column's squared error."""
    scores, counts = filling.scores(axes, axes.T, block), block.counts
    rows = filling.filled(block)
    errors = sum(counts[at] @ np.square(x - scores[at] @ axes) for at, x, _ in rows)
    return np.append(scores.T * counts @ scores, errors)
