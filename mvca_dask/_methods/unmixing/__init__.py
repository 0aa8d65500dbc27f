"""The pure sources of mixed rows."""
