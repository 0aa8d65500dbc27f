"""The races: each method, beside the peers that offer it."""
