"""TIFF images, with a result's columns as the samples of each pixel."""

import numpy as np
import tifffile

from mvca_dask._storage.exports.pieces import Export, pieces


def write(export: Export) -> None:
    starts, dtypes = {}, {}
    for name, values in export.results.items():
        dtypes[name] = np.dtype(values.dtype if values.dtype.kind == "f" else np.int32)
        bands = values.shape[1:] if values.shape[1:] != (1,) else ()
        # With no data this lays out an empty image, and says where its values go.
        place = tifffile.imwrite(
            export.files[name],
            shape=(*export.axes.shape, *bands),
            dtype=dtypes[name],
            photometric="minisblack",
            planarconfig="contig" if bands else None,
            returnoffset=True,
        )
        assert place is not None
        starts[name] = place[0]
    for _, piece in pieces(export.results, export.axes):
        for name, values in piece.items():
            with export.files[name].open("r+b") as file:
                file.seek(starts[name])
                starts[name] += file.write(values.astype(dtypes[name]).tobytes())
