from tests.reading import X, counts, rng, values_of  # noqa: F401
