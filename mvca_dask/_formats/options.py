# TEMPORARY
from mvca_dask._formats import ReadOptions  # noqa
