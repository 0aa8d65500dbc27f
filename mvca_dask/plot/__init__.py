"""Pictures of models and of their results, on matplotlib.

Each function draws on the `ax` that it is given, or on a new figure, and returns its axes.
"""

# These import matplotlib only when they draw, as workers import them but may not have it.
from mvca_dask.plot._components import component_maps, components, label_map
from mvca_dask.plot._fits import convergence, spectrum, sweep
from mvca_dask.plot._scores import pairs, scatter, sizes

__all__ = [
    "component_maps",
    "components",
    "convergence",
    "label_map",
    "pairs",
    "scatter",
    "sizes",
    "spectrum",
    "sweep",
]
