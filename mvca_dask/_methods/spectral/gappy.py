"""PCA of rows with gaps, by probabilistic PCA (Tipping and Bishop 1999).

A row is a mean, plus k standard normal factors times their loadings, plus noise of one variance.
EM fits that to the known entries, in a pass for each iteration. The noise shrinks a row's factors
by how little its entries say of them, where least squares would blow them up. Each gap is then
filled with its expected value, and the axes are the principal ones of the filled rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mvca_dask._core.block import Array, Block, State, view_rows
from mvca_dask._core.errors import InputError
from mvca_dask._core.passes import Context, Reduction, Solver, on
from mvca_dask._kernels.tiles import dense, tile_rows, tiles
from mvca_dask._methods.spectral.problem import (
    Columns,
    Problem,
    Solution,
    descending,
    graded,
    signed,
)
from mvca_dask._solvers.iteration import Loop
from mvca_dask._solvers.method import Method, Stopping, Tolerances, Totals
from mvca_dask._solvers.sampling import draw

# The least noise, as a share of a column's variance. It keeps the k×k systems solvable.
RIDGE = 1e-10
# In a row's scores a known entry weighs 1, and a filled one 1 + FILL_WEIGHT·(k/d)². With equal
# weights, many axes carry the known entries' noise into the reconstruction of the gaps: on
# simulated rank 2 under strong noise, 8 axes of 20 did worse than the columns' means. Few axes
# carry little, and extra weight would only shrink their variances.
FILL_WEIGHT = 10.0
# The search for the axes of the filled rows stops at this relative gain in variance, or so many
# passes. It begins from the loadings, so only axes weaker than the noise have far to go.
AXES_TOL = 1e-6
MOST_AXES_PASSES = 12
# The most loadings for each known entry. On 15 simulated rows, 0.5 filled worse than the means.
MOST_SPENT = 0.3
# Columns whose deviation is over so many times the median may have more noise too. A trial on so
# many rows decides.
UNEVEN = 3
TRIAL_ROWS = 1000


@dataclass(frozen=True)
class Standard:
    """Puts rows in standard units."""

    origin: Array
    spreads: Array

    def tiles(self, block: Block, k: int) -> Iterator[tuple[slice, Array, Array]]:
        """Yield rows with zeros in their gaps, and ones where they have none."""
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

    units: Standard
    #: Its (k, d) loadings, and the (d,) deviations of its noise, in those units.
    loadings: Array
    noise: Array

    def filled(self, block: Block) -> Iterator[tuple[slice, Array, Array]]:
        """Yield rows with their expected values in the gaps, and ones where they have none."""
        whitened = self.loadings / self.noise
        for place, values, known in self.units.tiles(block, len(whitened)):
            factors = _factors(whitened, _grams(whitened, known, 1.0), values / self.noise)
            yield place, values + factors @ self.loadings * (1 - known), known

    def scores(self, axes: Array, duals: Array, block: Block) -> Array:
        """Fit the filled rows by (k, d) orthonormal axes, and multiply that by (d, k) duals."""
        scores = np.empty((len(block), len(axes)))
        for place, values, known in self.filled(block):
            for part in tiles(len(values), tile_rows(24 * len(axes) ** 2, 4)):
                weights = 1 + FILL_WEIGHT * (len(axes) / len(axes.T)) ** 2 * (1 - known[part])
                grams = _grams(axes, weights, 0.0)
                scores[place][part] = _factors(axes, grams, values[part] * weights)
        return np.asarray(scores @ (axes @ duals))


@dataclass(frozen=True)
class Gappy(Method):
    """The model is the loadings `axes`, (k, d), `shift`, (d,), and `log_noise`, in standard units.

    The objective is the geometric mean of the known entries' variances under the model, up to a
    factor. It falls as the likelihood rises, and is positive, so that `tol` can be relative.
    """

    n_factors: int
    units: Standard
    centred: bool
    #: The columns' mean square, in standard units.
    variance: float
    #: The share of the known entries that is left out of the noise's divisor.
    spent: float
    default_tols: Tolerances = field(default=Tolerances(1e-9, 1e-7, 1e-8), kw_only=True)

    @classmethod
    def of(
        cls, k: int, columns: Columns, known_share: float, spreads: Array, centred: bool
    ) -> "Gappy":
        d = len(spreads)
        # Many loadings can fit the known entries of few rows exactly, which would leave no noise
        # and so no shrinkage. Each therefore takes one entry from the noise's divisor, as in
        # regression. More than d − 1 factors would add nothing.
        counts = np.arange(1, min(k, max(d - 1, 1)) + 1)
        spent = counts * (d - (counts - 1) / 2) / (columns.n_effective * d * known_share)
        n_factors = max(int(np.sum(spent <= MOST_SPENT)), 1)
        units = Standard(columns.mean * centred, spreads)
        variance = (
            float(np.mean((columns.variance + columns.mean**2 * (not centred)) / spreads**2)) or 1.0
        )
        return cls(n_factors, units, centred, variance, min(spent[n_factors - 1], MOST_SPENT))

    @property
    def repairs(self) -> bool:
        return False

    def starts(self, sample: Block, rng: np.random.Generator, count: int) -> list[State]:
        """The PCA of the rows with the means in their gaps."""
        k, n_columns = self.n_factors, len(self.units.origin)
        shares = sample.counts[:, None] / sample.counts.sum()
        basis = rng.standard_normal((n_columns, min(2 * k + 10, n_columns)))
        for _ in range(6):
            basis = np.linalg.qr(basis)[0]
            images = sum(x.T @ (x @ basis * shares[at]) for at, x, _ in self.units.tiles(sample, k))
            basis, before = np.asarray(images), basis
        values, turn = descending(before.T @ basis)
        axes = np.sqrt(values[:k, None]) * turn[:k] @ before.T
        noise = (self.variance * n_columns - values[:k].sum()) / max(n_columns - k, 1)
        return [self._model(axes, np.zeros(n_columns), noise)]

    def summarise(self, model: State, block: Block, costs: Array | None = None) -> Totals:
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
            n_known += counts @ known.sum(axis=1)
        sums = {"grams": grams, "targets": targets, "moments": moments}
        sums |= {"error": np.array(error), "n_known": np.array(n_known)}
        return Totals(float(deviance), sums)

    def evaluate(self, model: State, phase: str, n_misfits: int = 0) -> Solver[Totals]:
        totals = yield from super().evaluate(model, phase)
        exponent = min(totals.objective / self._divisor(totals) - 1, 300)
        return replace(totals, objective=self._noise(model) * float(np.exp(exponent)))

    def update(self, model: State, totals: Totals) -> State:
        k, moments = self.n_factors, totals.sums["moments"]
        grams = totals.sums["grams"].reshape(-1, k + 1, k + 1)
        old = np.column_stack([model["axes"].T, model["shift"]])
        # The ridge pulls towards the old values, so a column that these rows lack stays.
        ridge = RIDGE * moments.diagonal() + 1e-300
        pulled = totals.sums["targets"] + ridge * old
        solved = np.linalg.solve(grams + np.diag(ridge), pulled[..., None])[..., 0]
        # Moving the factors' own mean and covariance into the model takes EM far fewer iterations
        # (Liu, Rubin and Wu's parameter expansion).
        axes, centre = solved[:, :k].T, moments[:k, k] / totals.weight
        root = np.linalg.cholesky(moments[:k, :k] / totals.weight - np.outer(centre, centre))
        noise = totals.sums["error"] / self._divisor(totals)
        return self._model(root.T @ axes, solved[:, k] + centre @ axes, noise)

    def extrapolate(self, model: State, before: State, stride: float) -> State | None:
        return {name: now + stride * (now - before.get(name, now)) for name, now in model.items()}

    def shrunk(self, model: State, totals: Totals, columns: Columns) -> State:
        """Solve each column once more, with the spread of all the columns' loadings as a prior.

        That barely moves a column with many entries, and tames one with few.
        """
        k, axes, noise = self.n_factors, model["axes"], self._noise(model)
        prior = np.diag(np.full(k + 1, self.variance))
        prior[:k, :k] = axes @ axes.T / axes.shape[1]
        # The posterior mean is (G + σ²P⁻¹)⁻¹t, here in a form that allows a singular prior P.
        grams = totals.sums["grams"].reshape(-1, k + 1, k + 1) @ prior
        grams += noise * totals.weight / columns.n_effective * np.eye(k + 1)
        solved = np.linalg.solve(grams, totals.sums["targets"][..., None])[..., 0] @ prior
        return self._model(solved[:, :k].T, solved[:, k], noise)

    def solution(
        self, model: State, k: int, columns: Columns, spreads: Array, rng: np.random.Generator
    ) -> Solver[tuple[Solution, State]]:
        """Return the axes of the filled rows over `spreads`, and the values that fill gaps."""
        units = Standard(self.units.origin + self.units.spreads * model["shift"], spreads)
        ratios = self.units.spreads / spreads
        loadings = model["axes"] * ratios
        filling = Filling(units, loadings, np.sqrt(self._noise(model)) * ratios)
        # Subspace iteration, from the loadings and some random vectors.
        n_random = min(k + 10, len(spreads)) - len(loadings)
        images, held = np.vstack([loadings, rng.standard_normal((n_random, len(spreads)))]), 0.0
        for _ in range(MOST_AXES_PASSES):
            basis = np.linalg.qr(images.T)[0].T
            images = yield Reduction(partial(_images, filling, basis), phase="finding axes")
            values, turn = graded(basis @ images.T)
            before, held = held, values[:k].sum()
            if held - before <= AXES_TOL * held or len(basis) == len(spreads):
                break
        basis, images = turn[:k] @ basis, turn[:k] @ images
        residuals = np.linalg.norm(images - values[:k, None] * basis, axis=1) / (values[0] or 1)
        # Turn the axes so that the scores, as `transform` gives them, are uncorrelated.
        sums = yield Reduction(partial(_score_sums, filling, basis), phase="scoring")
        values, turn = graded(sums[: k * k].reshape(k, k) / columns.weight)
        axes = signed(turn @ basis, None)
        variance = values @ axes**2 + sums[k * k :] / columns.weight
        columns = replace(columns, mean=units.origin / spreads, variance=variance)
        residuals = np.abs(turn) @ residuals
        solution = Solution("em", columns, values, np.zeros(k), np.arange(k), axes, residuals, k)
        fitted = {"fill_loadings": loadings, "fill_noise": filling.noise}
        return solution, fitted | {"mean": units.origin, "scale": spreads}

    def _model(self, axes: Array, shift: Array, noise: float) -> State:
        noise = max(noise, RIDGE * self.variance)
        return {"axes": axes, "shift": shift, "log_noise": np.array(np.log(noise))}

    def _noise(self, model: State) -> float:
        # A checkpoint of release 0.1.0 has none.
        noise = np.exp(model["log_noise"]) if "log_noise" in model else self.variance / 100
        return float(max(noise, RIDGE * self.variance))

    def _divisor(self, totals: Totals) -> float:
        return float(totals.sums["n_known"] * (1 - self.spent))


def likeliest(
    context: Context, problem: Problem, k: int, columns: Columns, known_share: float, size: int
) -> Solver[Gappy]:
    """Return the method, in the columns' own units or in evened ones, as a sample prefers.

    The noise is the same in every column. If the columns have different units, it is not, and the
    factors would then fill a large column wildly in order to fit the noise of the next largest.
    """
    method_in = partial(Gappy.of, k, columns, known_share, centred=problem.centred)
    plain, deviations = method_in(problem.spreads(columns)), np.sqrt(columns.variance)
    usual = np.quantile(deviations[deviations > 0], 0.5, method="lower") if deviations.any() else 1
    if problem.scaled or deviations.max() <= UNEVEN * usual:
        return plain
    # A fixed seed, so that a fit that resumes makes the same choice.
    rng = np.random.default_rng(0)
    sample = (yield from draw(context, min(size, max(TRIAL_ROWS, 10 * k)), rng)).block
    methods, objectives = [plain, method_in(np.maximum(deviations, usual))], []
    for method in methods:
        loop = Loop(Context.of(sample), method, Stopping(1e-3, 30), "choosing units, iteration")
        run = yield from on(sample, loop.converge(method.starts(sample, rng, 1)[0]))
        objectives.append(np.log(run.totals.objective) + 2 * np.log(method.units.spreads).mean())
    return methods[int(np.argmin(objectives))]


def known_columns() -> Solver[tuple[Columns, float]]:
    """Return the mean and variance of each column's known entries, and the share that is known."""
    moments, (weight, squared_weight) = yield Reduction(_moments, _merged, phase="column means")
    weights, mean, scatter = moments
    if not weights.all():
        raise InputError(
            f"Column {weights.argmin()} has no value in any row that counts. Leave it out with a "
            "mask."
        )
    return Columns(weight, mean, scatter / weights, squared_weight), weights.mean() / weight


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


def _moments(block: Block) -> tuple[Array, Array]:
    """Return each column's weight, mean and scatter, and the rows' Σw and Σw²."""
    total, counts = (np.zeros((3, block.rows.shape[1])), np.zeros(2)), block.counts
    for place in tiles(len(block), tile_rows(24 * block.rows.shape[1], 1)):
        values, some = dense(view_rows(block.rows, place)), counts[place]
        weights = some @ ~np.isnan(values)
        mean = some @ np.nan_to_num(values) / np.maximum(weights, 1e-300)
        scatter = some @ np.nan_to_num(values - mean) ** 2
        sums = np.array([some.sum(), some @ some])
        total = _merged(total, (np.stack([weights, mean, scatter]), sums))
    return total


def _merged(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
    first, second = one[0], other[0]
    weights, gap = first[0] + second[0], second[1] - first[1]
    share = second[0] / np.maximum(weights, 1e-300)
    scatter = first[2] + second[2] + gap**2 * share * first[0]
    return np.stack([weights, first[1] + gap * share, scatter]), one[1] + other[1]
