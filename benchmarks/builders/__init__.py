"""The two large stores, built from Debian's packages."""
