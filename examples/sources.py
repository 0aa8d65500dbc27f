"""Sources, stable components and residuals, on real data. docs/sources.md has the findings."""

import argparse
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.io
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import roc_auc_score

import mvca_dask as md
from examples.figures import COLOURS, panels
from examples.output import publish, quiet
from examples.pet.scoring import angles, matching

RANKS = (2, 5, 10, 20, 40)


def unmix_samson(data):
    X = scipy.io.loadmat(data / "hyperspectral/samson_1.mat")["V"].T
    truth = scipy.io.loadmat(data / "hyperspectral/samson_end3.mat")
    spectra, shares = truth["M"].T, truth["A"].T
    models = {"Unmixing": md.Unmixing(3), "NMF": md.NMF(3, random_state=0)}
    models |= {name: md.Unmixing(3, name) for name in ("anchors", "min-volume")}
    figure, axes = panels(1, 3, width=3.2, height=2.7, sharey=True)
    for ax, spectrum in zip(axes, spectra, strict=True):
        ax.plot(spectrum, c="0.75", lw=4, label="Reference")
        ax.set_xlabel("Band")
    found = {}
    for colour, (name, model) in zip(COLOURS, models.items(), strict=False):
        W = model.fit_transform(X)
        order = matching(spectra, model.components_)
        # The reference's spectra peak at about 1, and its abundances sum to 1.
        peaks = model.components_[order].max(axis=1)
        H, W = model.components_[order] / peaks[:, None], W[:, order] * peaks
        W /= W.sum(axis=1, keepdims=True)
        radians = np.radians(angles(spectra, H).diagonal()).mean()
        found[name] = {"angle, rad": radians, "abundance RMSE": np.sqrt(np.mean((W - shares) ** 2))}
        for ax, curve in zip(axes, H if name in ("Unmixing", "NMF") else (), strict=False):
            ax.plot(curve, c=colour, label=name)
    axes[0].legend()
    return figure, {"against the reference": pd.DataFrame(found).T}


def find_programmes(data):
    cells = anndata.read_h5ad(data / "singlecell/pbmc_facs.h5ad")
    first, second = (md.ConsensusNMF(6, random_state=seed).fit(cells) for seed in (0, 1))
    cosines, W = first.components_ @ second.components_.T, first.transform(cells)
    usage = pd.DataFrame(W / W.sum(axis=1, keepdims=True))
    by_type = usage.groupby(cells.obs["subpop"].to_numpy()).mean().T
    by_type["stability"] = first.stability_
    return None, {
        "matched cosines between two seeds": cosines[linear_sum_assignment(-cosines)],
        "mean share of each component in each sorted type": by_type,
    }


def compare_residuals(data):
    """Models of MNIST's zeros and ones: how they clean others, and whether they notice twos."""
    digits, rng = np.load(data / "paper/mnist012.npz"), np.random.default_rng(0)
    X, y = digits["X"] / 255, digits["y"]
    known = rng.random(len(X)) < 0.5
    train, test, odd = X[known & (y < 2)], X[~known], y[~known] == 2
    noisy_train, noisy = (rows + rng.normal(0, 0.3, rows.shape) for rows in (train, test[~odd]))
    errors, areas = {}, {}
    for kind in (md.MVCA, md.PCA):
        cleaners = [kind(k).fit(noisy_train) for k in RANKS]
        cleaned = (model.inverse_transform(model.transform(noisy)) for model in cleaners)
        errors[kind.__name__] = [np.sqrt(np.mean((rows - test[~odd]) ** 2)) for rows in cleaned]
        norms = (kind(k).fit(train).residual_norms(test) for k in RANKS)
        areas[kind.__name__] = [roc_auc_score(odd, scores) for scores in norms]
    return None, {
        "RMS error after denoising, from 0.3": pd.DataFrame(errors, RANKS).T,
        "area under the ROC curve for twos": pd.DataFrame(areas, RANKS).T,
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m examples.sources", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of real data sets")
    parser.add_argument("out", type=Path, help="a folder for the figure and findings")
    args = parser.parse_args(arguments)
    steps = {"samson": unmix_samson, "programmes": find_programmes, "residuals": compare_residuals}
    with quiet():
        for name, step in steps.items():
            publish(args.out / f"sources-{name}", *step(args.data))


if __name__ == "__main__":
    main()
