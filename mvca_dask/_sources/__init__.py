"""Rows from memory, from stored chunks or from a graph, whatever their format."""
