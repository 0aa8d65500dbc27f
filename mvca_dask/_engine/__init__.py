"""Runs passes over a matrix within the memory budget, on threads or on a Dask cluster."""
