"""Where the layers meet: blocks, sources, reductions, errors and settings."""
