from mvca_dask._cluster import check_shared_output as check_shared_output  # TEMPORARY
