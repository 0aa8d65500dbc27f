"""Analyse real regional curves: a scan of OpenNeuro's ds004869 (Yan et al.), then PBR28's."""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import mvca_dask as md
from examples.figures import COLOURS, panels, scatter_groups
from examples.output import publish, quiet
from examples.pet import retest
from examples.pet.phantom import frame_means, frame_weights
from examples.pet.scoring import angles, percent_error

SCAN = "pet/ds004869/sub-01_ses-baseline"
KS = range(2, 8)
K, N_FACTORS = 4, 6


def analyse(data: Path):
    sidecar = json.loads((data / f"{SCAN}_pet.json").read_text(encoding="utf-8"))
    starts, durations = (np.array(sidecar[key]) for key in ("FrameTimesStart", "FrameDuration"))
    weights = frame_weights(starts, durations, sidecar["RadionuclideHalfLife"])
    samples = pd.read_csv(data / f"{SCAN}_recording-manual_blood.tsv", sep="\t")
    blood = frame_means(samples.time, samples.whole_blood_radioactivity, starts, durations)

    # The table has a row for each frame, in Bq/mL. The matrix has one for each region, in kBq/mL.
    regions = md.open_matrix(
        data / f"{SCAN}_desc-preproc_seg-gtm_tacs.tsv",
        features=0,
        drop_columns=["frame_start", "frame_end"],
        feature_scale=np.full(len(starts), 1 / 1000),
    )
    names = pd.Series(regions.row_names)
    # Weights that average 1 leave the scores in kBq/mL.
    relative = {"feature_weight": weights / weights.mean()}
    pca = md.sweep(md.PCA(), regions, range(1, KS.stop), **relative)
    kmeans = md.sweep(md.KMeans(n_init=10, random_state=0), regions, KS, **relative)
    fcm = md.sweep(md.FuzzyCMeans(random_state=0), regions, KS, **relative)
    nmf = md.sweep(md.NMF(random_state=0), regions, KS, feature_weight=weights)
    # The regions form a continuum with no best k, so the figure shows the simplest division.
    labels = np.asarray(md.KMeans(2, n_init=10, random_state=0).fit(regions, **relative).labels_)

    free = {
        "NMF": md.NMF(N_FACTORS, random_state=0).fit(regions, feature_weight=weights),
        "Unmixing": md.Unmixing(K).fit(regions, feature_weight=weights),
    }
    minutes = (starts + durations / 2) / 60
    figure, (left, middle, right) = panels(1, 3, width=3.7, height=3.4)
    middle.plot(minutes, blood, "k.-", lw=0.8, label="Sampled")
    closest = {}
    for colour, (name, model) in zip(COLOURS, free.items(), strict=False):
        apart = angles(blood[None], model.components_)[0]
        curve = model.rescale(apart.argmin(), blood).components_[apart.argmin()]
        closest[name] = {"angle (degrees)": apart.min(), "error (%)": percent_error(curve, blood)}
        middle.plot(minutes, curve, c=colour, label=name)

    # A fixed component keeps its units, so its score is a share of blood, like a blood volume.
    held = md.NMF(N_FACTORS + 1, init="custom", fixed_components=[0], random_state=0)
    volumes = 100 * np.asarray(held.fit_transform(regions, H=blood[None], feature_weight=weights))
    volumes = pd.Series(volumes[:, 0], names)

    scatter_groups(left, np.asarray(md.PCA(2).fit_transform(regions, **relative)), labels, size=24)
    left.set(title="Regions, by k-means cluster", xlabel="PCA axis 1", ylabel="PCA axis 2")
    left.legend()
    middle.set(title="The component most like blood", xlabel="Minutes", ylabel="kBq/mL")
    middle.set_xscale("log")
    middle.xaxis.set_major_formatter("{x:g}")
    middle.legend()
    right.hist(volumes, 20, color=COLOURS[0])
    right.set(title="With blood held fixed", xlabel="Blood's score (%)", ylabel="Regions")

    sweeps = {"PCA": pca, "k-means": kmeans, "FCM": fcm, "NMF": nmf}
    kinds = np.where(names.str.startswith("ctx-"), "cerebral cortex", "other")
    return figure, {
        "best k": pd.Series({name: result.best_k or "none" for name, result in sweeps.items()}),
        "warnings": pd.Series(
            [w for r in sweeps.values() for w in r.warnings] + [*free["Unmixing"].warnings_]
        ),
        "the region richest in each source": names[
            np.asarray(free["Unmixing"].transform(regions)).argmax(axis=0)
        ],
        "PCA": pca.table,
        "NMF": nmf.table,
        "regions in each cluster": pd.crosstab(labels, kinds, rownames=["cluster"], colnames=[""]),
        "the smallest cluster": names[labels == np.bincount(labels).argmin()],
        "the component most like blood": pd.DataFrame(closest).T,
        "blood's score when held fixed (%)": volumes.describe(),
        "its largest scores (%)": volumes.nlargest(3),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m examples.pet.regional", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds pet/")
    parser.add_argument("out", type=Path, help="a folder for the figure and findings")
    args = parser.parse_args(arguments)
    if not (folder := (args.data / SCAN).parent).is_dir():
        parser.error(f"{folder} is not a folder; docs/pet.md says what goes in it")
    with quiet(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No k|The best k|These rows|Component", md.FitWarning)
        publish(args.out / "pet-regional", *analyse(args.data))
        publish(args.out / "pet-retest", *retest.analyse(args.data))


if __name__ == "__main__":
    main()
