"""Analyse a simulated PET scan, and score every result against its truth."""

import argparse
import itertools
import tempfile
import warnings
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap

import mvca_dask as md
from examples.figures import COLOURS, panels
from examples.output import publish, quiet
from examples.pet import scoring
from examples.pet.phantom import (
    FRAME_DURATIONS,
    FRAME_STARTS,
    TISSUES,
    Phantom,
    frame_weights,
    tissue_curves,
)

K = len(TISSUES)
KS = range(2, 8)
MINUTES = (FRAME_STARTS + FRAME_DURATIONS / 2) / 60


def open_scan(store):
    return md.open_matrix(store, variable="activity", mask=da.from_zarr(store, "mask"))


def fit_nmf(matrix, *, weighted, init=None):
    model = md.NMF(K, init=init, negative="allow", random_state=0)
    return model.fit(matrix, feature_weight=frame_weights() if weighted else None)


def choose_k(phantom, store):
    """How many components or clusters each method asks for."""
    scan, weights = open_scan(store), frame_weights()
    sweep = partial(md.sweep, X=scan, ks=KS, feature_weight=weights)
    # Weights that average 1 leave the variances in the squares of the scan's units.
    relative = weights / weights.mean()
    sweeps = {
        "PCA": sweep(md.PCA(), ks=range(1, KS.stop), feature_weight=relative),
        "k-means": sweep(md.KMeans(n_init=10, random_state=0), feature_weight=relative),
        "FCM": sweep(md.FuzzyCMeans(random_state=0), feature_weight=relative),
        "NMF": sweep(md.NMF(negative="allow", random_state=0)),
        "Unmixing": sweep(md.Unmixing(random_state=0)),
    }
    shown = ("truncation_error", "within_variance", "xie_beni", *["held_out_error"] * 2)
    figure, axes = panels(1, 5, width=2.4, height=2.7)
    for ax, column, (name, result) in zip(axes, shown, sweeps.items(), strict=True):
        values = result.table[column]
        ax.plot(values, "o-", c=COLOURS[0], ms=4)
        if k := result.best_k:
            ax.plot(k, values[k], "o", c=COLOURS[1], ms=12, mfc="none", mew=2)
        ax.set(title=f"{name}: {k or 'no k'}", xlabel="k", xticks=values.index)
        ax.set_ylabel(column.replace("_", " ").capitalize())
    # Xie–Beni divides by the distance between the closest centres, which may all but coincide.
    axes[2].set(yscale="log", ylabel="Xie–Beni index")
    findings = {"best k": pd.Series({name: result.best_k for name, result in sweeps.items()})}
    findings |= {f"{n}'s warnings": pd.Series(r.warnings) for n, r in sweeps.items() if r.warnings}
    return figure, findings | {name: result.table for name, result in sweeps.items()}


def cluster(phantom, store):
    """Tissue classes by k-means, and partial-volume memberships by fuzzy c-means."""
    scan, weights, truth = open_scan(store), frame_weights(), tissue_curves()
    starts = {"n_init": 10, "random_state": 0}
    kmeans = md.KMeans(K, **starts).fit(scan, feature_weight=weights)
    fcm = md.FuzzyCMeans(K, m=1.5, **starts).fit(scan, feature_weight=weights)
    models = {
        "k-means": kmeans,
        "k-means, frames as they are": md.KMeans(K, **starts).fit(scan),
        "FCM, m = 1.5": fcm,
        "FCM, m = 2": md.FuzzyCMeans(K, **starts).fit(scan, feature_weight=weights),
    }
    errors = {name: scoring.label_error(model.labels_, phantom) for name, model in models.items()}

    def matching(model):
        """Pair the centres with the tissues by their angles under the frames' weights."""
        return scoring.matching(truth * np.sqrt(weights), model.cluster_centers_ * np.sqrt(weights))

    memberships = scan.unflatten(fcm.transform(scan)).data[..., matching(fcm)]

    middle = np.s_[:, :, phantom.shape[2] // 2]
    tissue_of = np.append(matching(kmeans).argsort(), -1)
    classes = tissue_of[scan.unflatten(kmeans.labels_)[middle].to_numpy()]
    rows = {
        "Truth": (phantom.labels()[middle], phantom.fractions()[middle]),
        "k-means, then FCM": (classes, memberships[middle]),
    }
    figure, axes = panels(2, 1 + K, width=2.1, height=2.1)
    for row, (name, arrays) in zip(axes, rows.items(), strict=True):
        labels, shares = da.compute(*arrays)
        colours = ListedColormap(["white", *COLOURS[:K]])
        row[0].imshow(labels.T, colours, vmin=-1.5, vmax=K - 0.5, origin="lower")
        row[0].set_ylabel(name)
        for ax, share in zip(row[1:], np.where(labels.T < 0, np.nan, shares.T), strict=True):
            image = ax.imshow(share, vmin=0, vmax=1, origin="lower")
    for ax, title, colour in zip(axes[0], ("classes", *TISSUES), ("k", *COLOURS), strict=False):
        ax.set_title(title, color=colour)
    for ax in axes.flat:
        ax.set(xticks=[], yticks=[], frame_on=False)
    figure.colorbar(image, ax=axes, label="Share", shrink=0.8)
    correlations = pd.Series(scoring.map_correlations(memberships, phantom), TISSUES)
    return figure, {
        "voxels in the wrong class (%)": pd.Series(errors),
        "correlation of FCM's memberships with the true shares": correlations,
    }


def factorise(phantom, store):
    """Source curves, with the one most like the sampled blood scaled to it."""
    scan, truth, samples = open_scan(store), tissue_curves(), phantom.sampled_blood()
    sampled = ~np.isnan(samples)
    models = {
        "Unmixing": md.Unmixing(K).fit(scan, feature_weight=frame_weights()),
        "NMF": fit_nmf(scan, weighted=True),
        "NMF from pure rows": fit_nmf(scan, weighted=True, init="rows"),
    }
    figure, axes = panels(1, K, width=2.8, height=3.1, sharex=True)
    for ax, tissue, curve in zip(axes, TISSUES, truth, strict=True):
        ax.plot(MINUTES, curve, c="0.75", lw=4, label="Truth")
        ax.set(title=tissue, xlabel="Minutes", xscale="log")
        ax.xaxis.set_major_formatter("{x:g}")
    scores, angles, correlations = {}, {}, {}
    for colour, (name, model) in zip(COLOURS, models.items(), strict=False):
        blood = scoring.angles(samples[None, sampled], model.components_[:, sampled]).argmin()
        model = model.rescale(blood, samples)
        others = np.delete(np.arange(K), blood)
        order = [blood, *others[scoring.matching(truth[1:], model.components_[others])]]
        curves = model.components_[order]
        areas = curves[0] @ FRAME_DURATIONS, truth[0] @ FRAME_DURATIONS
        scores[name] = {
            "scan": scoring.reconstruction_error(model, scan, phantom),
            "blood curve": scoring.percent_error(curves[0], truth[0]),
            "area under it": 100 * (areas[0] / areas[1] - 1),
        }
        angles[name] = scoring.angles(truth, curves).diagonal()
        maps = scan.unflatten(model.transform(scan)).data[..., order]
        correlations[name] = scoring.map_correlations(maps, phantom)
        # Nothing that was measured fixes the other scales, so they are drawn at the best one.
        factors = np.append(1, ((curves * truth).sum(1) / (curves**2).sum(1))[1:])
        for ax, curve in zip(axes, curves * factors[:, None], strict=True):
            ax.plot(MINUTES, curve, c=colour, label=name)
    axes[0].plot(MINUTES, samples, "k.", label="Sampled blood")
    axes[0].set_ylabel("kBq/mL")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)

    noisy = da.where(phantom.mask()[..., None], da.from_zarr(store, "activity"), np.nan)
    others = {"the scan itself": scoring.percent_error(noisy, phantom.noise_free())}
    for k in (K - 1, K):
        others[f"PCA({k})"] = scoring.reconstruction_error(md.PCA(k).fit(scan), scan, phantom)
    return figure, {
        "error against the truth (%)": pd.DataFrame(scores).T,
        "the same error without NMF (%)": pd.Series(others),
        "angle to the true curve (degrees)": pd.DataFrame(angles, TISSUES).T,
        "correlation of the maps with the true shares": pd.DataFrame(correlations, TISSUES).T,
    }


def unmix(phantom):
    """Return the worst angle to a true curve in degrees, and the error in blood's area in %."""
    truth, voxels = tissue_curves(), phantom.activity().compute()[phantom.mask().compute()]
    model = md.Unmixing(K).fit(voxels, feature_weight=frame_weights())
    curves = model.rescale("closest", phantom.sampled_blood()).components_
    curves = curves[scoring.matching(truth, curves)]
    area = curves[0] @ FRAME_DURATIONS / (truth[0] @ FRAME_DURATIONS)
    return scoring.angles(truth, curves).diagonal().max(), 100 * (area - 1)


def vary(shape, n_seeds):
    """Unmixing on a coarser grid and a finer one, at three levels of noise."""
    grids = [tuple(round(size * factor) for size in shape) for factor in (2 / 3, 1, 4 / 3)]
    found = pd.DataFrame(
        [
            (grid[0], noise, *unmix(Phantom(grid, noise, seed)))
            for grid, noise, seed in itertools.product(grids, (0.5, 1, 2), range(n_seeds))
        ],
        columns=["grid", "noise", "worst angle", "area (%)"],
    )
    figure, axes = panels(1, 2, width=4.2)
    for ax, column in zip(axes, found.columns[2:], strict=True):
        for colour, (grid, own) in zip(COLOURS, found.groupby("grid"), strict=False):
            ax.plot(own["noise"], own[column], "o", c=colour, label=f"{grid} voxels across")
        ax.set(xlabel="Noise", ylabel=column.capitalize())
    axes[0].legend()
    return figure, {"over the seeds": found.groupby(["grid", "noise"]).agg(["min", "max"])}


def compare_weights(shape, seeds):
    """Return plain and weighted NMF's error against the noise-free scan, for each seed."""
    rows = []
    for seed in seeds:
        phantom = Phantom(shape, seed=seed)
        with tempfile.TemporaryDirectory() as folder:
            phantom.write(store := Path(folder, "phantom.zarr"))
            scan = open_scan(store)
            models = (fit_nmf(scan, weighted=weighted) for weighted in (False, True))
            rows.append([scoring.reconstruction_error(model, scan, phantom) for model in models])
    return pd.DataFrame(rows, pd.Index(seeds, name="seed"), ["Plain", "Weighted"])


def weigh(shape, n_seeds):
    errors = compare_weights(shape, range(n_seeds))
    figure, (left, right) = panels(1, 2, width=4.2)
    left.stairs(frame_weights(), np.append(FRAME_STARTS, FRAME_DURATIONS.sum()) / 60, color="black")
    left.set(xlabel="Minutes", ylabel="Frame weight (effective seconds)", ylim=(0, None))
    for name, colour, marker in zip(errors, COLOURS, "os", strict=False):
        right.plot(errors[name], marker, c=colour, label=f"{name} NMF")
    right.set(xlabel="Seed", ylabel="Error against noise-free (%)", xticks=errors.index)
    right.set_ylim(0, 1.15 * errors.max(axis=None))
    right.legend(loc="lower right")
    return figure, {
        "error against the noise-free scan (%)": errors.agg(["mean", "min", "max"]),
        "seeds in which weighted NMF wins": (errors.Weighted < errors.Plain).sum(),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m examples.pet.simulated", description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the figures and findings")
    parser.add_argument("--shape", nargs=3, type=int, default=Phantom.shape, help="in voxels")
    parser.add_argument("--seeds", type=int, default=10, help="of the noise, or 0")
    args = parser.parse_args(arguments)
    phantom = Phantom(tuple(args.shape))
    with quiet(), warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        # Doubts are part of the findings.
        warnings.filterwarnings("ignore", "No k|The best k|These rows|.* coincide", md.FitWarning)
        phantom.write(store := Path(folder, "phantom.zarr"))
        for name, step in {"k": choose_k, "classes": cluster, "curves": factorise}.items():
            publish(args.out / f"pet-{name}", *step(phantom, store))
        if args.seeds:
            publish(args.out / "pet-unmixing", *vary(phantom.shape, args.seeds))
            publish(args.out / "pet-weights", *weigh(phantom.shape, args.seeds))


if __name__ == "__main__":
    main()
