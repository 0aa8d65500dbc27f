# TEMPORARY
from mvca_dask._formats import VariableInfo, describe  # noqa
