"""The methods in plain dense float64 NumPy, sharing no code with the package."""

import numpy as np
from scipy.optimize import nnls


def mvca(X, k):
    """Return the axes, their mean vector values, eigenvalues and 1-based ranks."""
    X = np.asarray(X, float)
    _, singular, axes = np.linalg.svd(X, full_matrices=False)
    along = axes @ X.mean(axis=0)
    order = np.argsort(-(along**2))[:k]
    turned = axes[order] * np.sign(along[order])[:, None]
    return turned, along[order] ** 2, singular[order] ** 2 / len(X), order + 1


def pca(X, k, center=True):
    """Return the axes, and all the eigenvalues."""
    X = np.asarray(X, float)
    if center:
        X = X - X[0]
        X = X - X.mean(axis=0)
    _, singular, axes = np.linalg.svd(X, full_matrices=False)
    signs = np.sign(axes[np.arange(k), np.abs(axes[:k]).argmax(axis=1)])
    return axes[:k] * signs[:, None], singular**2 / (len(X) - center)


def squared_distances(X, centres):
    return np.square(np.asarray(X, float)[:, None] - centres).sum(axis=2)


def inertia(X, centres):
    return sum(
        squared_distances(X[start : start + 10_000], centres).min(axis=1).sum()
        for start in range(0, len(X), 10_000)
    )


def weighted_mu(X, weights, W, H, n_steps):
    """Return W, H and the cost after each of Lee and Seung's weighted steps."""
    costs = []
    for _ in range(n_steps):
        W = W * ((weights * X) @ H.T) / ((weights * (W @ H)) @ H.T)
        H = H * (W.T @ (weights * X)) / (W.T @ (weights * (W @ H)))
        costs.append((weights * np.square(X - W @ H)).sum() / 2)
    return W, H, costs


def best_w(X, H, weights=1.0):
    roots = np.sqrt(np.broadcast_to(weights, X.shape))
    return np.array([nnls((H * r).T, x * r)[0] for x, r in zip(X, roots, strict=True)])


def divergence(X, fitted):
    counted = X > 0
    return (X[counted] * np.log(X[counted] / fitted[counted])).sum() - X.sum() + fitted.sum()


def filled_by_ppca(X, k, centred):
    """Return X with expected values in its gaps, and its mean, by EM on the d×d covariance."""
    (n, d), gaps = X.shape, np.isnan(X)
    mean, covariance = np.nanmean(X, axis=0) * centred, np.eye(d)
    n_loadings = k * d - k * (k - 1) / 2
    for _ in range(150):
        among_known = np.where(gaps[:, None] | gaps[:, :, None], np.eye(d), covariance)
        slopes = np.linalg.solve(among_known, covariance * ~gaps[:, :, None])
        filled = mean + np.einsum("ni,nij->nj", np.nan_to_num(X - mean), slopes)
        doubt = (covariance - covariance @ slopes).sum(axis=0)
        mean = filled.mean(axis=0) * centred
        values, vectors = np.linalg.eigh(((filled - mean).T @ (filled - mean) + doubt) / n)
        values[:-k] = values[:-k].sum() / (d - k - n_loadings / n)
        covariance = vectors * values @ vectors.T
    # The last step solves each column under a prior.
    noise = values[0]
    loadings = vectors[:, -k:] * np.sqrt(values[-k:] - noise)

    def factors_of(loadings, mean):
        doubts = np.linalg.inv(np.eye(k) + (loadings.T * ~gaps[:, None]) @ loadings / noise)
        return np.einsum("nk,nkl->nl", np.nan_to_num(X - mean) @ loadings / noise, doubts), doubts

    factors, doubts = factors_of(loadings, mean)
    terms, origin = np.column_stack([factors, np.full(n, centred)]), np.nanmean(X, axis=0) * centred
    prior = np.diag(np.full(k + 1, np.nanmean((X - origin) ** 2, axis=0).mean()))
    prior[:k, :k] = loadings.T @ loadings / d
    for column, known in enumerate(~gaps.T):
        gram = terms[known].T @ terms[known] + noise * np.linalg.inv(prior)
        gram[:k, :k] += doubts[known].sum(axis=0)
        solved = np.linalg.solve(gram, terms[known].T @ (X - origin)[known, column])
        loadings[column], mean[column] = solved[:k], origin[column] + solved[k]
    return np.where(gaps, mean + factors_of(loadings, mean)[0] @ loadings.T, X), mean
