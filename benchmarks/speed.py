"""Race the peers that work in memory.

python -m benchmarks.speed -o docs/benchmarks [--only PATTERN] [--list]
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks import blas, racing, standings, tables
from benchmarks.data import Data, parser_for
from benchmarks.races import cluster, nmf, spectral
from benchmarks.racing import Race

#: What the manual gives as the way to cluster embeddings quickly.
QUICK = {"max_passes": 1, "sample_size": 30_000}


def races(data: Data) -> dict[str, dict[str, Callable[..., Race]]]:
    """Return, for each matrix, what makes each of its races from the matrix."""
    many, setting = data.clusters(1024), ", ".join(f"{key}={value}" for key, value in QUICK.items())
    counts = {
        "MVCA(10)": partial(spectral.sparse_mvca, k=10),
        "PCA(50)": partial(spectral.sparse_pca, k=50),
        "NMF(20)": partial(nmf.least_squares, k=20),
        "KMeans(20)": partial(cluster.default_kmeans, k=20),
    }
    return {
        "gcide": {
            **counts,
            "KL NMF(20)": partial(nmf.divergence, k=20),
            "Cosine KMeans(20)": partial(cluster.default_kmeans, k=20, metric="cosine"),
            "PCA(50) beside R": partial(spectral.beside_irlba, k=50),
            "NMF(20) beside R": partial(nmf.beside_rcppml, k=20),
        },
        "pbmc_facs": counts,
        "minilm": {
            "KMeans(1024)": partial(cluster.beside_faiss, k=many),
            f"KMeans(1024, {setting})": partial(cluster.beside_superkmeans, k=many, **QUICK),
            "10 Lloyd steps, k=128": partial(cluster.lloyd, k=data.clusters(128), steps=10),
        },
        "fashion": {
            "PCA(50)": partial(spectral.dense_pca, k=50),
            "NMF(20)": partial(nmf.least_squares, k=20),
            "KMeans(100)": partial(cluster.default_kmeans, k=data.clusters(100)),
            "10 FCM steps, k=16, m=1.3": partial(cluster.fuzzy_steps, k=16, m=1.3),
        },
    }


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, help="the most runs of each entrant")
    options = parser.parse_args(arguments)
    data = Data(options.matrices, options.scale)

    def measure(make_race: Callable[..., Race], matrix: str) -> list[str]:
        race = make_race(data.real(matrix))
        race = replace(race, rounds=options.rounds or race.rounds)
        return standings.row(racing.run(race, racing.PAUSE_SECONDS * options.scale))

    entries = {
        f"{work}, {matrix}": partial(measure, make_race, matrix)
        for matrix, group in races(data).items()
        for work, make_race in group.items()
    }
    tables.measure_rows(entries, standings.HEADER, options, "speed.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()
