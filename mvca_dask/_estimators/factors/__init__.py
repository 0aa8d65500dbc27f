"""The estimators that write rows as sums of non-negative parts."""
