"""`Matrix`: a source with its axes, its names and the steps that prepare it."""
