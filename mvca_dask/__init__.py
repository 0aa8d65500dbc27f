"""MVCA, PCA, NMF, fuzzy c-means and k-means on matrices larger than memory."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, so that workers and `--help` do not
# wait for scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
