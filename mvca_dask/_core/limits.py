"""The largest sizes that are accepted. The manual's table of limits lists the same ones.

Each is well above real use, so a larger value is a slip, and would exhaust memory or never end.
"""

from mvca_dask._core.errors import InputError

LIMITS = {
    "rows": 10**12,
    "columns": 10**9,
    "files": 10**6,
    "n_components": 10**6,
    "n_clusters": 10**7,
    "n_landmarks": 10**6,
    "sample_size": 10**9,
    "n_init": 10**4,
    "values of k": 10**3,
}


def check_limit(name: str, value: int, owner: str = "") -> None:
    """Refuse a value past its limit. It is a parameter, or else what `owner` has so many of."""
    if value > LIMITS[name]:
        found = f"{owner} has too many {name}" if owner else f"{name}={value:,} is too large"
        remedy = "Split it into parts." if owner else "Lower it."
        raise InputError(f"{found}: the limit is {LIMITS[name]:,}. {remedy}")
