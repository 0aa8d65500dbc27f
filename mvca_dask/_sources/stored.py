# TEMPORARY
# ruff: noqa
from mvca_dask._sources.variable import Box, FlatSource, Unreadable, box_shape, chunk_boxes
from mvca_dask._sources.variable import contiguous_chunks, read_all, read_box
from mvca_dask._sources.variable import Variable as Stored
