"""Arrays and frames that the caller holds."""
