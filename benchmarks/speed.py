"""Run the races, and write the manual's table and chart.

python -m benchmarks.speed -o docs/benchmarks [--only PATTERN] [--list]
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import mvca_dask as md
from benchmarks import racing, simulated, standings, tables
from benchmarks.data import Data, parser_for
from benchmarks.races import cluster, nmf, reading, spectral
from benchmarks.racing import Race
from benchmarks.simulated import K

#: A race's name, and what makes it. A name says so if the data is simulated.
Entry = tuple[str, Callable[[], Race]]
#: What the manual gives as the way to cluster embeddings quickly.
QUICK = {"max_passes": 1, "sample_size": 30_000}


def on(data: Data, matrix: str, races: dict[str, Callable[..., Race]]) -> Iterator[Entry]:
    for work, race in races.items():
        yield f"{work}, {matrix}", lambda race=race: race(data.real(matrix))


def counts(data: Data) -> Iterator[Entry]:
    for matrix, least_squares_aim, m in (("gcide", 5, 1.02), ("pbmc_facs", 1, 1.1)):
        races = {
            "MVCA(10)": partial(spectral.sparse_mvca, k=10, target=1.5),
            "PCA(50)": partial(spectral.sparse_pca, k=50, target=1.5),
            "PCA(50) beside R": partial(spectral.beside_irlba, k=50),
            "NMF(20)": partial(
                nmf.least_squares, k=20, target=least_squares_aim, slack=nmf.SAME_OPTIMUM
            ),
            "NMF(20) beside R": partial(nmf.beside_rcppml, k=20),
            "KL NMF(20)": partial(nmf.divergence, k=20, target=20),
            "KMeans(20)": partial(cluster.default_kmeans, k=20, target=2),
            "Lloyd steps, k=20": partial(cluster.lloyd, k=20, target=2),
            "Cosine KMeans(20)": partial(cluster.default_kmeans, k=20, target=2, metric="cosine"),
            f"10 FCM steps, k=20, m={m}": partial(cluster.fuzzy_steps, k=20, m=m),
        }
        yield from on(data, matrix, races)


def embeddings(data: Data) -> Iterator[Entry]:
    k, setting = data.clusters(1024), ", ".join(f"{name}={value}" for name, value in QUICK.items())
    races = {
        "KMeans(1024)": partial(cluster.beside_faiss, k=k, target=3),
        f"KMeans(1024, {setting})": partial(cluster.beside_superkmeans, k=k, **QUICK),
        "Cosine KMeans(1024)": partial(cluster.beside_faiss, k=k, target=3, metric="cosine"),
        "PCA(50)": partial(spectral.dense_pca, k=50),
        "PCA(50), stored": lambda X: spectral.stored_pca(X, data.store("minilm"), 50, 5),
        "Lloyd steps, k=128": partial(cluster.lloyd, k=data.clusters(128), steps=10),
        "10 FCM steps, k=16, m=1.02": partial(cluster.fuzzy_steps, k=16, m=1.02),
    }
    yield from on(data, "minilm", races)


def images(data: Data) -> Iterator[Entry]:
    races = {
        "KMeans(100)": partial(cluster.default_kmeans, k=data.clusters(100), target=5),
        "NMF(20)": partial(nmf.least_squares, k=20, target=5, slack=0),
        "PCA(50)": partial(spectral.dense_pca, k=50),
        "Lloyd steps, k=16": partial(cluster.lloyd, k=16),
        "Lloyd steps, k=16, stored": lambda X: cluster.lloyd(X, 16, 8, 10, data.store("fashion")),
        "10 FCM steps, k=16, m=1.3": partial(cluster.fuzzy_steps, k=16, m=1.3),
        "20 mu steps, k=16": partial(nmf.mu_steps, k=16),
    }
    yield from on(data, "fashion", races)


def small(data: Data) -> Iterator[Entry]:
    for matrix, k in (("MNIST", 10), ("Samson", 3)):
        races = {
            f"PCA({k})": partial(spectral.dense_pca, k=k),
            f"Lloyd steps, k={k}": partial(cluster.lloyd, k=k),
            f"10 FCM steps, k={k}, m=1.3": partial(cluster.fuzzy_steps, k=k, m=1.3),
            f"NMF({k})": partial(nmf.beside_60_steps, k=k),
        }
        # Fits of milliseconds need many rounds for a steady median.
        for name, race in on(data, matrix, races):
            yield name, lambda race=race: replace(race(), rounds=7)


def text(data: Data) -> Iterator[Entry]:
    def race(matrix: str, n_rows: int) -> Race:
        rows = data.real(matrix)[:n_rows]
        return reading.table(data.kept(f"{matrix}.csv", partial(reading.write_table, rows)))

    yield "Reading a CSV of 20,000 rows, fashion", partial(race, "fashion", 20_000)
    yield "Reading a CSV of 20,000 rows, minilm", partial(race, "minilm", 20_000)


def mixtures(data: Data) -> Iterator[Entry]:
    def fuzzy() -> Race:
        X = data.simulated("mixtures", lambda: simulated.mixtures(data.rows(1_000_000)))
        return cluster.fuzzy_steps(X, K, 1.3, 20)

    def one_pass(kind: type) -> Race:
        store = data.mixture_store(1_000_000, simulated.CHUNK_ROWS)
        return reading.fit_beside_decoding(store, kind(K), 1.3)

    yield "10 FCM steps, k=16, m=1.3, simulated", fuzzy
    for kind in (md.MVCA, md.PCA):
        yield f"{kind.__name__}(16), stored, simulated", partial(one_pass, kind)


def beyond_the_budget(data: Data) -> Iterator[Entry]:
    memory = max(data.rows(5_000_000) * 512 // 10, 64_000_000)
    store = partial(data.mixture_store, chunk_rows=16_384)

    def job(command: list[object], new_process: bool) -> Race:
        flags = [*command, "-k", K, "--max-passes", 3, "--memory", memory]
        return reading.command_beside_decoding(
            store(5_000_000), flags, 4.5, new_process=new_process
        )

    def default(model: object) -> Race:
        return reading.fit_beside_decoding(store(5_000_000), model, 6, memory)

    def growth(model: object) -> Race:
        return reading.tenfold(model, store(5_000_000), store(500_000), memory)

    methods = {
        "k-means": (md.KMeans(K), ["kmeans"]),
        "NMF": (md.NMF(K), ["nmf"]),
        "FCM": (md.FuzzyCMeans(K, m=1.3), ["fcm", "--m", 1.3]),
    }
    for name, (model, command) in methods.items():
        where = "10× the budget, simulated"
        yield f"{name} command of 3 passes, {where}", partial(job, command, True)
        yield f"{name} command of 3 passes, less start-up, {where}", partial(job, command, False)
        yield f"Default {name}, {where}", partial(default, model)
        yield f"Default {name}, 10× the rows, simulated", partial(growth, model)
    yield "MVCA(16), 10× the rows, simulated", partial(growth, md.MVCA(K))


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, help="the most runs of each entrant")
    options = parser.parse_args(arguments)
    data = Data(options.matrices, options.scale)

    def measure(make_race: Callable[[], Race]) -> list[str]:
        race = make_race()
        race = replace(race, rounds=options.rounds or race.rounds)
        return standings.row(racing.run(race, racing.PAUSE_SECONDS * options.scale))

    groups = (counts, embeddings, images, small, text, mixtures, beyond_the_budget)
    entries = {name: partial(measure, race) for group in groups for name, race in group(data)}

    def chart(rows: list[Sequence[str]]) -> None:
        standings.chart(rows, options.output / "speed.png")

    tables.measure_rows(entries, standings.HEADER, options, "speed.md", chart)


if __name__ == "__main__":
    main()
